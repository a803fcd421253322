//! Writes the headers, by filling the `@MARKS@` in those of `include/`.

use crate::table::{Function, Section, Table, Type};

/// `shmem.h`.
pub fn c(table: &Table) -> String {
    let constants = table.constants.iter().map(|constant| {
        let name = &constant.name;
        let old =
            if constant.has_old_name { format!("#define _{name} {name}\n") } else { "".into() };
        format!("#define {name} {}\n{old}", constant.value)
    });
    let generic = || table.sections.iter().filter(|section| section.is("generic"));
    include_str!("../include/shmem.h.in")
        .replace("@CONSTANTS@\n", &constants.collect::<String>())
        .replace("@FUNCTIONS@\n", &declarations(table, ""))
        .replace("@OVERLOADS@\n", &generic().map(overloads).collect::<String>())
        .replace("@GENERICS@\n", &generic().map(selections).collect::<String>())
}

/// `pshmem.h`.
pub fn profiling(table: &Table) -> String {
    include_str!("../include/pshmem.h.in").replace("@FUNCTIONS@\n", &declarations(table, "p"))
}

/// `shmem.fh`, which suits both fixed and free form.
pub fn fortran(table: &Table) -> String {
    let constants = table.constants.iter().map(|constant| {
        format!("      integer, parameter :: {} = {}\n", constant.name, constant.value)
    });
    include_str!("../include/shmem.fh.in").replace("@CONSTANTS@\n", &constants.collect::<String>())
}

fn prototype(function: &Function, name: &str, element: &Type) -> String {
    let kind = |kind: &str| kind.replace('T', &element.c);
    let parameters = function.parameters.iter().map(|each| kind(&each.kind) + &each.name);
    let list: Vec<String> = parameters.chain(function.is_variadic.then(|| "...".into())).collect();
    let list = if list.is_empty() { "void".into() } else { list.join(", ") };
    format!("{}{name}({list})", kind(&function.head.kind))
}

fn declarations(table: &Table, prefix: &str) -> String {
    let mut text = String::new();
    for section in table.sections.iter().filter(|section| !section.is("fortran")) {
        let mut lines = String::new();
        for (function, element) in section.instances() {
            let name = format!("{prefix}{}", function.name(element));
            let mark = match &*function.head.name {
                "shmem_global_exit" => "HALYARD_SHMEM_NORETURN",
                _ => "HALYARD_SHMEM_FUNCTION",
            };
            lines += &format!("{mark} {};\n", prototype(&function, &name, element));
        }
        if section.is("c-only") {
            lines = format!("#ifndef __cplusplus\n{lines}#endif\n");
        }
        text += &format!("\n/* {} */\n{lines}", section.comment);
    }
    text
}

fn generic_name(function: &Function) -> String {
    function.head.name.replace("{}_", "")
}

/// One type for each that C can tell apart.
fn distinct_types(section: &Section) -> impl Iterator<Item = &Type> {
    let is_first = |&(index, element): &(usize, &Type)| {
        section.types[..index].iter().all(|earlier| earlier.identity != element.identity)
    };
    section.types.iter().enumerate().filter(is_first).map(|(_, element)| element)
}

fn overloads(section: &Section) -> String {
    let mut text = String::new();
    for function in &section.functions {
        for form in section.forms(function) {
            for element in distinct_types(section) {
                let head = prototype(&form, &generic_name(function), element);
                let (name, arguments) = (form.name(element), form.arguments());
                text += &format!("inline {head} {{ return {name}({arguments}); }}\n");
            }
        }
    }
    text
}

fn selections(section: &Section) -> String {
    let define = |function: &Function| {
        let forms = section.forms(function);
        // Only the chosen arm is called, but each must compile, so the inner one has a default.
        let with_context = forms.get(1).map_or(String::new(), |form| {
            let inner = selection(section, form, ", default: shmem_init");
            format!(", \\\n    shmem_ctx_t: {inner}")
        });
        let (name, choice) = (generic_name(function), selection(section, function, &with_context));
        format!("#define {name}(...) {choice}(__VA_ARGS__)\n")
    };
    section.functions.iter().map(define).collect()
}

/// Chooses by the first parameter that points to elements.
fn selection(section: &Section, function: &Function, other_arms: &str) -> String {
    let mut parameters = function.parameters.iter().enumerate();
    let (index, pointer) = parameters.find(|(_, each)| each.kind.ends_with("T *")).expect("T *");
    let mut arms = String::new();
    for element in distinct_types(section) {
        let (c, name) = (&element.c, function.name(element));
        // Programs from before version 1.3 declare their flags volatile.
        arms += &format!(", \\\n    {c} *: {name}, volatile {c} *: {name}");
        if pointer.kind.starts_with("const") {
            arms += &format!(", const {c} *: {name}");
        }
    }
    format!("_Generic(HALYARD_SHMEM_ARGUMENT_{index}(__VA_ARGS__, 0){arms}{other_arms})")
}
