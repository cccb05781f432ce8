//! Holds the modules to their direction of imports, and the planner to its purity.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Each module of `src/`, and those of ours that it may use. A module comes after all that it uses.
const LAYERS: [(&str, &str); 24] = [
    ("testing", ""),
    ("timing", ""),
    ("model", "testing"),
    ("plan", "model timing"),
    ("environment", "model"),
    ("clock", "environment model"),
    ("lease", ""),
    ("logging", ""),
    ("credentials", "model"),
    ("consul", "credentials environment model testing timing"),
    ("nomad", "credentials model"),
    ("redis", "credentials environment lease model testing timing"),
    ("report", "consul model testing timing"),
    ("metrics", "model report testing"),
    ("http", "clock consul metrics model report"),
    ("observe", "environment model redis timing"),
    ("execute", "clock environment metrics model observe redis timing"),
    ("backup", "clock consul credentials model redis report testing"),
    ("agent", "clock consul environment execute http lease metrics model nomad observe plan redis timing"),
    ("sim", "agent consul environment execute model redis"),
    ("deploy", "clock consul credentials model nomad plan redis report testing"),
    ("cli", "agent backup clock consul credentials deploy execute logging model nomad plan redis report testing"),
    ("dropin", "agent cli consul credentials http logging model redis"),
    ("bin", ""),
];

/// Libraries, and the only modules that may name them.
const CONFINED: [(&str, &str); 4] = [
    ("consulrs::", "consul"),
    ("backoff::", "consul"),
    ("reqwest::", "backup consul credentials nomad"),
    ("redis::cmd", "redis sim"),
];

/// Every source file below `src/` with its module and text, but for the crate's roots.
fn sources() -> Vec<(String, PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut queue, mut sources) = (vec![root.clone()], Vec::new());
    while let Some(path) = queue.pop() {
        if path.is_dir() {
            queue.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let top = Path::new(path.strip_prefix(&root).unwrap().iter().next().unwrap());
            let module = top.file_stem().unwrap().to_str().unwrap().to_owned();
            sources.push((module, path.clone(), std::fs::read_to_string(path).unwrap()));
        }
    }
    sources.retain(|(module, ..)| module != "lib" && module != "main");
    assert!(sources.len() > LAYERS.len());
    sources
}

/// The modules that `text` names after `crate::`, alone or in braces.
fn imports(text: &str) -> impl Iterator<Item = &str> {
    let name = |path: &'_ str| path.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap().len();
    let paths = text.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split('}').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.map(move |path| &path.trim()[..name(path)]).filter(|name| !name.is_empty())
}

#[test]
fn imports_go_one_way() {
    for (position, (module, allowed)) in LAYERS.iter().enumerate() {
        let is_lower = |name| LAYERS[..position].iter().any(|(lower, _)| *lower == name);
        assert!(allowed.split_whitespace().all(is_lower), "{module} may use a module that is not below it");
    }
    for (module, path, text) in sources() {
        let (_, allowed) = LAYERS.iter().find(|(name, _)| *name == module).expect("every module has a layer");
        for used in imports(&text).filter(|used| *used != module) {
            assert!(allowed.split_whitespace().any(|name| name == used), "{} uses {used}", path.display());
        }
    }
}

/// The files of `folder` that `text`, the file at `path`, imports. Naming an item of a `mod.rs` imports that file.
fn imported_files(path: &Path, text: &str, folder: &Path) -> Vec<PathBuf> {
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let directory = path.parent().unwrap();
    let parent = if path.ends_with("mod.rs") { directory.parent().unwrap() } else { directory };
    let own = format!("crate::{}::", folder.file_name().unwrap().display());
    let file = |within: &Path, name: &str| {
        let choices = [within.join(format!("{name}.rs")), within.join(name).join("mod.rs"), within.join("mod.rs")];
        choices.into_iter().find(|choice| choice.exists())
    };
    let named = |prefix: &str, within: &Path| {
        let text = code.replace("crate::", "").replace(prefix, "crate::");
        imports(&text).filter_map(|name| file(within, name)).collect::<Vec<_>>()
    };
    let children =
        code.lines().filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'));
    let mut files = [named("super::", parent), named(&own.replace("crate::", "use "), folder)].concat();
    files.extend(children.filter_map(|name| file(directory, name)));
    files.retain(|file| file != path && file.starts_with(folder));
    files
}

#[test]
fn no_files_of_the_planner_the_agent_or_the_executor_import_each_other_in_a_circle() {
    let is_test = |path: &Path| path.iter().any(|part| part == "tests" || part == "tests.rs");
    for module in ["plan", "agent", "execute"] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module);
        let files = sources().into_iter().filter(|(own, path, _)| own == module && !is_test(path));
        let mut left: BTreeMap<_, _> =
            files.map(|(_, path, text)| (path.clone(), imported_files(&path, &text, &folder))).collect();
        assert!(left.values().map(Vec::len).sum::<usize>() > 2 * left.len(), "the imports of {module} were not found");
        while let Some(leaf) = left.iter().find(|(_, used)| used.iter().all(|file| !left.contains_key(file))) {
            left.remove(&leaf.0.clone());
        }
        assert!(left.is_empty(), "these files are in a circle, or import one: {:#?}", left.keys());
    }
}

#[test]
fn only_their_own_modules_know_consul_and_redis() {
    for (module, path, text) in sources() {
        for (library, _) in CONFINED.iter().filter(|(_, homes)| !homes.split(' ').any(|home| home == module)) {
            assert!(!text.contains(library), "{} uses {library}", path.display());
        }
    }
}

#[test]
fn the_planner_has_no_io_no_clock_and_no_chance() {
    let is_test = |path: &Path| path.iter().any(|part| part == "tests");
    for (_, path, text) in sources().iter().filter(|(module, path, _)| module == "plan" && !is_test(path)) {
        for word in
            ["async ", "tokio", "tracing", "Instant", "SystemTime", "std::fs", "std::env", "HashMap", "fastrand"]
        {
            assert!(!text.contains(word), "{} has {word}", path.display());
        }
    }
}
