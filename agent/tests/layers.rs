//! Imports point only downward, through the layers that `lib.rs` declares.

use std::{fs, path::Path};

use proc_macro2::{TokenStream, TokenTree};
use walkdir::WalkDir;

/// Imports that are downward and still forbidden.
const FORBIDDEN: [(&str, &str); 4] =
    [("cli", "daemon"), ("server", "daemon"), ("controller", "sys"), ("controller", "config")];

/// Returns the top-level modules that `tokens` name after `crate::`, in imports or in expressions.
fn list_imports(tokens: TokenStream) -> Vec<String> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let mut imports = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        match (token, tokens.get(index + 1), tokens.get(index + 3)) {
            (TokenTree::Group(group), ..) => imports.extend(list_imports(group.stream())),
            (TokenTree::Ident(name), Some(TokenTree::Punct(_)), Some(path)) if name == "crate" => {
                let members: Vec<_> = match path {
                    TokenTree::Group(group) => group.stream().into_iter().collect(),
                    module => vec![module.clone()],
                };
                let paths = members.split(|token| token.to_string() == ",");
                imports.extend(paths.filter_map(|path| Some(path.first()?.to_string())));
            }
            _ => {}
        }
    }
    imports
}

#[test]
fn imports_are_found_in_groups_and_in_expressions() {
    let source = "use crate::{a::{b, c}, d}; pub(crate) fn run() { crate::e::f() }";
    assert_eq!(list_imports(source.parse().unwrap()), ["a", "d", "e"]);
}

#[test]
fn no_module_imports_from_a_higher_layer() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let declarations = fs::read_to_string(root.join("lib.rs")).unwrap();
    let layers: Vec<_> = declarations
        .lines()
        .filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'))
        .collect();
    let find_layer = |name: &str| layers.iter().position(|&layer| layer == name);

    let (mut violations, mut import_count) = (Vec::new(), 0);
    for path in WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path()) {
        let module = path.strip_prefix(&root).unwrap().iter().next().unwrap_or_default();
        let module = module.to_str().unwrap().trim_end_matches(".rs");
        if path.extension().is_none_or(|extension| extension != "rs") || module == "main" {
            continue;
        }
        for import in list_imports(fs::read_to_string(&path).unwrap().parse().unwrap()) {
            import_count += 1;
            if find_layer(&import) < find_layer(module) || FORBIDDEN.contains(&(module, &import)) {
                violations.push(format!("{} imports {import}", path.display()));
            }
        }
    }
    assert!(import_count > 0 && violations.is_empty(), "{violations:#?}");
}
