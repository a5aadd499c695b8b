//! The modules import one way, as docs/architecture.md lists them, and no two files import each other.

use std::{collections::BTreeSet, fs, path::Path};

use syn::{Item, UseTree};

type Module = Vec<String>;

/// Each may import only from those before it.
const LAYERS: &str = "sync error throttle background clock limit key record store limiter policy registry http admin";

/// Adds each file's module, with each path in this crate that it imports.
fn read(folder: &Path, parent: &Module, imports: &mut BTreeSet<(Module, Module)>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let module = [parent, &[name.to_owned()][..]].concat();
        if path.is_dir() {
            read(&path, &module, imports);
        } else if path.extension().unwrap() == "rs" && !matches!(name, "mod" | "lib") {
            for item in syn::parse_file(&fs::read_to_string(&path).unwrap()).unwrap().items {
                if let Item::Use(item) = item {
                    let paths = paths(&item.tree).into_iter();
                    let own = paths.filter_map(|path| resolve(&module, &path));
                    imports.extend(own.map(|path| (module.clone(), path)));
                }
            }
        }
    }
}

fn paths(tree: &UseTree) -> Vec<Module> {
    match tree {
        UseTree::Path(path) => {
            let rest = paths(&path.tree).into_iter();
            rest.map(|rest| [vec![path.ident.to_string()], rest].concat()).collect()
        }
        UseTree::Group(group) => group.items.iter().flat_map(paths).collect(),
        UseTree::Name(name) => vec![vec![name.ident.to_string()]],
        UseTree::Rename(_) | UseTree::Glob(_) => vec![vec![]],
    }
}

fn resolve(module: &[String], path: &[String]) -> Option<Module> {
    match path[0].as_str() {
        "crate" => Some(path[1..].to_vec()),
        "super" => {
            let parent = &module[..module.len() - 1];
            resolve(parent, &path[1..]).or_else(|| Some([parent, &path[1..]].concat()))
        }
        _ => None,
    }
}

#[test]
fn imports_run_one_way() {
    let mut imports = BTreeSet::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &Vec::new(), &mut imports);
    assert!(imports.len() > 500);
    let layer = |path: &Module| LAYERS.split(' ').position(|layer| layer == path[0]);
    // Where two paths part, they name two files or folders that stand side by side.
    let mut uses = BTreeSet::new();
    for (module, path) in &imports {
        if module[0] == "admin" {
            assert!(layer(path).is_none_or(|_| path[0] == "admin"), "{module:?} uses {path:?}");
            continue;
        }
        assert!(layer(path) <= layer(module), "{module:?} uses {path:?}");
        let shared = module.iter().zip(path).take_while(|(a, b)| a == b).count();
        if shared < module.len().min(path.len()) {
            uses.insert((&module[..=shared], &path[..=shared]));
        }
    }
    let both_ways: Vec<_> = uses.iter().filter(|(a, b)| uses.contains(&(b, a))).collect();
    assert!(both_ways.is_empty(), "{both_ways:?}");
}
