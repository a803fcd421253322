//! Writes the Rust side of the table: its constants, and the functions that the library exports.

use crate::table::{Function, Section, Table, Type};

pub fn constants(table: &Table) -> String {
    let lines = table.constants.iter().map(|constant| {
        format!("pub const {}: std::ffi::c_int = {};\n", constant.name, constant.value)
    });
    lines.collect()
}

pub fn functions(table: &Table) -> String {
    let mut text = String::new();
    for section in &table.sections {
        for (function, element) in section.instances() {
            text += &entry(section, &function, element);
        }
    }
    text
}

fn rust_type(c: &str, element: &Type) -> String {
    let c = c.trim().trim_start_matches("volatile ");
    if let Some(target) = c.strip_suffix('*') {
        return match target.strip_prefix("const ") {
            Some(target) => format!("*const {}", rust_type(target, element)),
            None => format!("*mut {}", rust_type(target, element)),
        };
    }
    let rust = match c {
        "T" => &element.rust,
        "void" | "char" => "u8",
        "int" => "c_int",
        "long" => "i64",
        "size_t" => "usize",
        "ptrdiff_t" => "isize",
        "uint64_t" => "u64",
        "shmem_ctx_t" => "ContextHandle",
        "shmem_team_t" => "TeamHandle",
        "shmem_team_config_t" => "TeamConfig",
        _ => panic!("no Rust type for {c:?}"),
    };
    rust.to_owned()
}

fn entry(section: &Section, function: &Function, element: &Type) -> String {
    let name = function.name(element);
    let mut kinds = function.parameters.iter().chain([&function.head]).map(|each| each.kind.trim());
    if element.name == "longdouble" && kinds.any(|kind| kind == "T") {
        return format!("written_in_c!({name}, p{name} => halyard_{name});\n");
    }

    let (mut parameters, mut body) = (String::new(), format!("let call = Call(&\"{name}\"); "));
    for parameter in &function.parameters {
        let (name, mut kind) = (&parameter.name, rust_type(&parameter.kind, element));
        if section.is("fortran") && !kind.starts_with('*') {
            kind.insert(0, '&');
            body += &format!("let {name} = *{name}; ");
        }
        parameters += &format!("{name}: {kind}, ");
    }
    let arguments = function.arguments();
    let mut all = vec!["call"];
    if !function.parameters.iter().any(|parameter| parameter.name == "ctx") {
        body += "let ctx = ContextHandle::DEFAULT; ";
        all.extend(section.is("context").then_some("ctx"));
    }
    all.extend((!arguments.is_empty()).then_some(&*arguments));
    let expression = function.expression.replace("..", &all.join(", "));
    body += &format!("unsafe {{ {} }}", expression.replace("<T>", &format!("<{}>", element.rust)));
    let result = match function.head.kind.trim() {
        "void" => {
            body.push(';');
            String::new()
        }
        kind => format!("-> {}", rust_type(kind, element)),
    };

    let export = |name: &str, body: &str| {
        let attributes = "#[unsafe(no_mangle)] #[inline(never)]";
        format!("{attributes} unsafe extern \"C\" fn {name}({parameters}) {result} {{ {body} }}\n")
    };
    if section.is("fortran") {
        return export(&format!("{name}_"), &body);
    }
    export(&name, &body)
        + &export(&format!("p{name}"), &format!("unsafe {{ {name}({arguments}) }}"))
}
