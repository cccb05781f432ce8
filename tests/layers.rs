//! Holds the modules to their direction of imports, and the planner to its purity.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// Each module of `src/`, and those of ours that it may use. A module comes after all that it uses.
const LAYERS: [(&str, &str); 26] = [
    ("testing", ""),
    ("timing", ""),
    ("model", "testing timing"),
    ("plan", "model timing"),
    ("diagnose", "model plan timing"),
    ("environment", "model"),
    ("clock", "environment model"),
    ("lease", ""),
    ("logging", ""),
    ("credentials", "model"),
    ("consul", "credentials environment model testing timing"),
    ("nomad", "credentials model"),
    ("vault", "credentials"),
    ("redis", "credentials environment lease model testing timing"),
    ("report", "consul model testing timing"),
    ("metrics", "model report testing"),
    ("http", "clock consul metrics model report"),
    ("observe", "environment model redis timing"),
    ("execute", "clock environment metrics model observe redis timing"),
    ("backup", "clock consul credentials model redis report testing"),
    (
        "agent",
        "clock consul credentials diagnose environment execute http lease metrics model nomad observe plan redis timing",
    ),
    ("sim", "agent consul environment execute model redis"),
    ("deploy", "clock consul credentials diagnose model nomad plan redis report testing vault"),
    ("cli", "agent backup clock consul credentials deploy diagnose execute logging model nomad redis report testing"),
    ("dropin", "agent cli consul credentials http logging model redis"),
    ("bin", ""),
];

/// Libraries, and the only modules that may name them.
const CONFINED: [(&str, &str); 4] = [
    ("consulrs::", "consul"),
    ("backoff::", "consul"),
    ("reqwest::", "backup consul credentials nomad vault"),
    ("redis::cmd", "redis sim"),
];

/// Every source file below a folder, with its text. Cargo runs a test in the package's root.
fn files_below(folder: &str) -> Vec<(PathBuf, String)> {
    let (mut queue, mut files) = (vec![PathBuf::from(folder)], Vec::new());
    while let Some(path) = queue.pop() {
        if path.is_dir() {
            queue.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push((path.clone(), std::fs::read_to_string(path).unwrap()));
        }
    }
    assert!(!files.is_empty(), "{folder} has no source files");
    files
}

/// Every source file below `src/` with its module and text, but for the crate's roots.
fn sources() -> Vec<(String, PathBuf, String)> {
    let module = |path: &Path| path.with_extension("").iter().nth(1).unwrap().display().to_string();
    let mut sources: Vec<_> = files_below("src").into_iter().map(|(path, text)| (module(&path), path, text)).collect();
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
        // A planner case also reads the words of its plan.
        let is_case = module == "plan" && path.iter().any(|part| part == "tests");
        for used in imports(&text).filter(|used| *used != module && !(is_case && *used == "diagnose")) {
            assert!(allowed.split_whitespace().any(|name| name == used), "{} uses {used}", path.display());
        }
    }
}

/// The words and marks of a file's code, without its comments, its literals and the tests at its end.
fn tokens(text: &str) -> Vec<&str> {
    let (mut rest, mut tokens) = (text.split("#[cfg(test)]\nmod tests {").next().unwrap(), Vec::new());
    while let Some(first) = rest.chars().next() {
        let word = rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len());
        let through = |from: usize, end: &str| rest[from..].find(end).map_or(rest.len(), |at| from + at + end.len());
        let hashes = &rest[word..rest.len() - rest[word..].trim_start_matches('#').len()];
        let length = match first {
            '/' if rest.starts_with("//") => through(2, "\n"),
            '/' if rest.starts_with("/*") => through(2, "*/"),
            '\'' if rest.starts_with("'\\") => through(3, "'"),
            '\'' if rest.chars().nth(2) == Some('\'') => through(1, "'"),
            '"' => {
                let mut end = 1;
                while rest.as_bytes()[end] != b'"' {
                    end += if rest.as_bytes()[end] == b'\\' { 2 } else { 1 };
                }
                end + 1
            }
            _ if ["r", "br"].contains(&&rest[..word]) && rest[word + hashes.len()..].starts_with('"') => {
                through(word + hashes.len() + 1, &format!("\"{hashes}"))
            }
            _ => {
                let length = if rest.starts_with("::") { 2 } else { word.max(first.len_utf8()) };
                tokens.push(&rest[..length]);
                length
            }
        };
        rest = rest[length..].trim_start();
    }
    tokens
}

/// The paths that one file names.
#[derive(Default)]
struct Names<'a> {
    /// What its `use` lines bring in, by the name that they give it.
    bound: BTreeMap<&'a str, Vec<&'a str>>,
    /// Those in its code and its private `use` lines. A `mod` or a `pub use` alone uses nothing.
    used: Vec<Vec<&'a str>>,
}

impl<'a> Names<'a> {
    fn of(text: &'a str) -> Self {
        let (tokens, mut names) = (tokens(text), Self::default());
        let mut at = 0;
        while let Some(&token) = tokens.get(at) {
            let (before, rest) = (tokens[..at].last().copied(), &tokens[at + 1..]);
            if token == "use" && rest[0] != "<" {
                let tree = rest.split_inclusive(|token| *token == ";").next().unwrap();
                names.bind(tree, matches!(before, Some("pub" | ")")));
                at += tree.len();
            } else if !matches!(before, Some("::" | "mod")) && rest.first() != Some(&":") {
                let more = rest.chunks_exact(2).take_while(|pair| pair[0] == "::").map(|pair| pair[1]);
                let path: Vec<_> = [token].into_iter().chain(more).collect();
                names.used.extend((path.len() > 1 || before != Some(".") && token != "*").then_some(path));
            }
            at += 1;
        }
        names
    }

    /// Takes in what follows a `use`, such as `a::{self, b::{c, d as e}};`.
    fn bind(&mut self, tree: &[&'a str], is_public: bool) {
        let (mut path, mut depths) = (Vec::new(), Vec::new());
        for (at, &token) in tree.iter().enumerate() {
            match token {
                "{" => depths.push(path.len()),
                "," | "}" | ";" => {
                    if ![",", "}"].contains(&tree[at - 1]) {
                        let name = if tree[at - 1] == "self" { path[path.len() - 1] } else { tree[at - 1] };
                        self.used.extend((!is_public || name == "*").then(|| path.clone()));
                        self.bound.insert(name, path.clone());
                    }
                    depths.pop_if(|_| token == "}");
                    path.truncate(depths.last().copied().unwrap_or(0));
                }
                "::" | "as" => {}
                _ if at > 0 && (token == "self" || tree[at - 1] == "as") => {}
                _ => path.push(token),
            }
        }
    }
}

/// Each file and its names, by its module: `src/a` for both `src/a.rs` and `src/a/mod.rs`.
type Modules<'a> = BTreeMap<PathBuf, (&'a Path, Names<'a>)>;

/// The file that defines the item which `module` calls `path`. There is none if the path ends at a module.
fn definer<'a>(modules: &Modules<'a>, module: &Path, path: &[&str]) -> Option<&'a Path> {
    let ((file, names), (&name, rest)) = (modules.get(module)?, path.split_first()?);
    let is_root = |module: &&Path| {
        modules.get(*module).is_some_and(|(file, _)| file.ends_with("lib.rs") || file.ends_with("main.rs"))
    };
    let is_child = modules.contains_key(&module.join(name));
    match (name, names.bound.get(name)) {
        ("crate", _) => definer(modules, module.ancestors().find(is_root)?, rest),
        ("super", _) => definer(modules, module.parent()?, rest),
        ("self", _) => definer(modules, module, rest),
        ("*", _) => panic!("a glob hides what is imported from {}; name the items", file.display()),
        _ if is_child && !rest.is_empty() => definer(modules, &module.join(name), rest),
        (_, Some(bound)) if is_child || bound[0] != name => definer(modules, module, &[bound, rest].concat()),
        _ => (!is_child).then_some(file),
    }
}

/// Files that each import the next, and the last the first. A file imports those that define the items it names, so
/// a call of a method imports nothing.
fn circle(files: &[(PathBuf, String)]) -> Option<Vec<&Path>> {
    let mut modules = Modules::new();
    for (file, text) in files {
        let is_folder = ["mod.rs", "lib.rs", "main.rs"].iter().any(|name| file.ends_with(name));
        let module = if is_folder { file.parent().unwrap().to_owned() } else { file.with_extension("") };
        assert!(modules.insert(module, (file, Names::of(text))).is_none(), "{} is a second root", file.display());
    }
    let mut left = BTreeMap::new();
    for (module, (file, names)) in &modules {
        let imported = names.used.iter().filter_map(|path| definer(&modules, module, path));
        left.insert(*file, imported.filter(|other| other != file).collect::<BTreeSet<_>>());
    }
    while let Some((&leaf, _)) = left.iter().find(|(_, used)| used.iter().all(|file| !left.contains_key(file))) {
        left.remove(leaf);
    }
    // Each file that is left imports another, so a walk among them comes back on itself.
    let mut walk = vec![*left.keys().next()?];
    loop {
        let next = *left[walk[walk.len() - 1]].iter().find(|file| left.contains_key(*file)).unwrap();
        match walk.iter().position(|file| *file == next) {
            Some(start) => return Some(walk.split_off(start)),
            None => walk.push(next),
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut files = [files_below("src"), files_below("lab/src")].concat();
    let is_test = |path: &Path| path.iter().any(|part| part == "tests" || part == "tests.rs");
    files.retain(|(path, _)| !is_test(path) && path != Path::new("src/main.rs"));
    if let Some(circle) = circle(&files) {
        panic!("each of these files imports the next, and the last the first: {circle:#?}");
    }
}

#[test]
fn a_circle_is_found_however_it_is_written() {
    let circle_with = |file: &str, code: &str| {
        let files = [
            ("src/lib.rs", "mod a; mod top;"),
            ("src/top.rs", "use crate::a::{Own, b::Deep}; pub struct Top;"),
            ("src/a/mod.rs", "pub mod b; mod user; pub use user::User; pub struct Own;"),
            ("src/a/user.rs", "use super::Own; pub struct User;"),
            ("src/a/b/mod.rs", "mod deep; pub use self::deep::Inner as Deep;"),
            ("src/a/b/deep.rs", "pub struct Inner;"),
        ];
        let files = files.map(|(path, text)| (path.into(), format!("{text} {}", if path == file { code } else { "" })));
        circle(&files).into_iter().flatten().map(|path| path.display().to_string()).collect::<Vec<_>>().join(" ")
    };
    for code in [
        "use crate::top::Top;",
        "use super::super::{super::{top::{Top as T}}, Own};",
        "use crate::top::{self}; fn f(_: top::Top) {}",
        r#"fn f() { g('"', "//\\", r"\", crate::top::Top) }"#,
    ] {
        assert_eq!(circle_with("src/a/b/deep.rs", code), "src/a/b/deep.rs src/top.rs", "{code}");
    }
    for code in ["fn f(_: User) {}", "fn f() { user::g() }"] {
        assert_eq!(circle_with("src/a/mod.rs", code), "src/a/mod.rs src/a/user.rs", "{code}");
    }
    for code in ["use crate::a::User;", "// crate::top::Top", r#"const S: &str = "\" crate::top::Top";"#] {
        assert_eq!(circle_with("src/a/b/deep.rs", code), "", "{code}");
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
    for (_, path, text) in
        sources().iter().filter(|(module, path, _)| ["plan", "diagnose"].contains(&module.as_str()) && !is_test(path))
    {
        for word in
            ["async ", "tokio", "tracing", "Instant", "SystemTime", "std::fs", "std::env", "HashMap", "fastrand"]
        {
            assert!(!text.contains(word), "{} has {word}", path.display());
        }
    }
}
