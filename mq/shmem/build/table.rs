//! Reads `api.table`, whose first lines give its syntax. A mistake in it fails the build.

use std::collections::HashMap;

/// An element type.
#[derive(Clone, Default)]
pub struct Type {
    pub name: String,
    pub c: String,
    pub rust: String,
    /// The name of the type that C cannot tell it from, or else its own.
    pub identity: String,
}

pub struct Constant {
    pub name: String,
    pub value: String,
    pub has_old_name: bool,
}

/// A C type and a name: a parameter, or a function and its result.
#[derive(Clone)]
pub struct Declaration {
    pub kind: String,
    pub name: String,
}

/// A row of the table, with `{}` and `T` still in it.
#[derive(Clone)]
pub struct Function {
    pub head: Declaration,
    pub parameters: Vec<Declaration>,
    pub is_variadic: bool,
    pub expression: String,
}

pub struct Section {
    pub comment: String,
    pub types: Vec<Type>,
    pub functions: Vec<Function>,
    flags: Vec<String>,
}

#[derive(Default)]
pub struct Table {
    pub constants: Vec<Constant>,
    pub sections: Vec<Section>,
}

impl Table {
    pub fn parse(text: &str) -> Self {
        let mut table = Self::default();
        let mut sets = HashMap::from([("-".to_owned(), vec![Type::default()])]);
        let mut abbreviations = HashMap::new();
        for line in text.replace("\n    ", " ").lines() {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let line = expand(line, &abbreviations);
            let (keyword, rest) = split(&line, " ");
            match keyword {
                "const" => {
                    let words: Vec<&str> = rest.split(' ').collect();
                    let (name, value) = (words[0].to_owned(), words[1].to_owned());
                    table.constants.push(Constant { name, value, has_old_name: words.len() > 2 });
                }
                "type" => {
                    let (name, columns) = split(rest, ":");
                    let mut columns = columns.split(" | ").chain([name]).map(str::to_owned);
                    let [c, rust, identity] = [(); 3].map(|()| columns.next().expect(&line));
                    sets.insert(name.into(), vec![Type { name: name.into(), c, rust, identity }]);
                }
                "set" => {
                    let (name, members) = split(rest, ":");
                    let types = members.split(' ').flat_map(|member| sets[member].clone());
                    sets.insert(name.to_owned(), types.collect());
                }
                "let" => {
                    let (name, text) = split(rest, ":");
                    abbreviations.insert(name.to_owned(), text.to_owned());
                }
                _ if line.starts_with('[') => {
                    let (words, comment) = split(&line[1..], "]");
                    let mut flags: Vec<String> = words.split(' ').map(str::to_owned).collect();
                    let (types, comment) = (sets[&flags.remove(0)].clone(), comment.to_owned());
                    table.sections.push(Section { comment, types, functions: Vec::new(), flags });
                }
                _ => table.sections.last_mut().expect(&line).functions.push(Function::parse(&line)),
            }
        }
        table
    }
}

impl Section {
    pub fn is(&self, flag: &str) -> bool {
        self.flags.iter().any(|own| own == flag)
    }

    /// The row itself, and its form with a context if the section has one.
    pub fn forms(&self, function: &Function) -> Vec<Function> {
        let mut forms = vec![function.clone()];
        if self.is("context") {
            let mut form = function.clone();
            form.head.name = form.head.name.replacen("shmem_", "shmem_ctx_", 1);
            form.parameters.insert(0, Declaration::parse("shmem_ctx_t ctx"));
            forms.push(form);
        }
        forms
    }

    /// Every form of every row, with each type.
    pub fn instances(&self) -> impl Iterator<Item = (Function, &Type)> {
        let forms = self.functions.iter().flat_map(|function| self.forms(function));
        forms.flat_map(|form| self.types.iter().map(move |element| (form.clone(), element)))
    }
}

impl Function {
    fn parse(line: &str) -> Self {
        let (prototype, expression) = split(line, ") =");
        let (head, list) = split(prototype, "(");
        let parameters = list.split(", ").filter(|text| !matches!(*text, "void" | "..."));
        Self {
            head: Declaration::parse(head),
            parameters: parameters.map(Declaration::parse).collect(),
            is_variadic: list.ends_with("..."),
            expression: expression.to_owned(),
        }
    }

    pub fn name(&self, element: &Type) -> String {
        self.head.name.replace("{}", &element.name)
    }

    /// The parameters' names, as a caller passes them on.
    pub fn arguments(&self) -> String {
        self.parameters.iter().map(|parameter| &*parameter.name).collect::<Vec<_>>().join(", ")
    }
}

impl Declaration {
    fn parse(text: &str) -> Self {
        let (kind, name) = text.split_at(text.rfind([' ', '*']).expect(text) + 1);
        Self { kind: kind.to_owned(), name: name.to_owned() }
    }
}

fn split<'a>(text: &'a str, separator: &str) -> (&'a str, &'a str) {
    let (before, after) =
        text.split_once(separator).unwrap_or_else(|| panic!("no {separator:?} in {text:?}"));
    (before.trim(), after.trim())
}

fn expand(line: &str, abbreviations: &HashMap<String, String>) -> String {
    let mut pieces = line.split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let end = piece.find(|c: char| !c.is_ascii_uppercase() && c != '_').unwrap_or(piece.len());
        expanded += abbreviations.get(&piece[..end]).expect(line);
        expanded += &piece[end..];
    }
    expanded
}
