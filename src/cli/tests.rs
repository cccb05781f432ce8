//! Holds docs/cli.md and docs/runbook.md against the code.

use std::collections::BTreeSet;

use clap::{Arg, CommandFactory};

use super::Cli;
use crate::testing::{doc_path, first_cells, read_doc};

fn flags() -> Vec<(String, Arg)> {
    let command = Cli::command();
    let all = command.get_subcommands().flat_map(|sub| sub.get_arguments().map(|arg| (sub.get_name(), arg)));
    all.filter(|(_, arg)| arg.get_long().is_some()).map(|(name, arg)| (name.to_owned(), arg.clone())).collect()
}

fn flag_table() -> String {
    let mut rows: Vec<([String; 2], Vec<String>)> = Vec::new();
    for (command, arg) in flags() {
        let choices: Vec<_> = arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
        let value = match arg.get_value_names() {
            _ if !arg.get_action().takes_values() => String::new(),
            Some([name]) if choices.is_empty() => format!(" {}", name.replace('|', "\\|")),
            _ => format!(" {}", choices.join("\\|")),
        };
        let default = arg.get_default_values().first().map(|value| format!(" [default: {}]", value.display()));
        let meaning = format!("{}{}", arg.get_help().expect("every flag has help"), default.unwrap_or_default());
        let row = [format!("`--{}{value}`", arg.get_long().unwrap()), meaning];
        match rows.iter_mut().find(|(known, _)| *known == row) {
            Some((_, commands)) => commands.push(command),
            None => rows.push((row, vec![command])),
        }
    }
    let everywhere = rows.iter().map(|(_, commands)| commands.len()).max().unwrap();
    rows.sort_by_key(|(_, commands)| commands.len() != everywhere);
    let line = |([flag, meaning], commands): &([String; 2], Vec<String>)| {
        let commands = if commands.len() == everywhere { "all but backups".to_owned() } else { commands.join(", ") };
        format!("| {flag} | {commands} | {meaning} |\n")
    };
    format!("| Flag | Commands | Meaning |\n|---|---|---|\n{}", rows.iter().map(line).collect::<String>())
}

#[test]
fn the_flag_reference_is_what_the_code_defines() {
    let page = read_doc("docs/cli.md");
    let (prose, _) = page.split_once("| Flag |").expect("the page ends with the table of flags");
    let expected = format!("{prose}{}", flag_table());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(doc_path("docs/cli.md"), &expected).unwrap();
    }
    assert!(read_doc("docs/cli.md") == expected, "docs/cli.md is outdated; run this test with UPDATE_DOCS=1");
}

#[test]
fn every_flag_but_those_of_consent_has_a_variable_of_the_same_name() {
    for (_, arg) in flags() {
        let long = arg.get_long().unwrap();
        let expected = (!["accept-data-loss", "missing", "replace", "insecure", "ephemeral", "delete-data"]
            .contains(&long))
        .then(|| format!("ATTACHE_{}", long.to_uppercase().replace('-', "_")));
        assert_eq!(arg.get_env().map(|name| name.display().to_string()), expected);
    }
}

#[test]
fn every_command_is_in_the_reference_and_has_examples_that_parse() {
    let command = Cli::command();
    let names: BTreeSet<_> = command.get_subcommands().map(|sub| sub.get_name().to_owned()).collect();
    assert_eq!(first_cells("docs/cli.md", "Commands"), names);
    for sub in command.get_subcommands() {
        let help = sub.get_after_help().map(ToString::to_string).unwrap_or_default().replace("\\\n", "");
        assert!(help.contains(&format!("attache {}", sub.get_name())), "{} has no example", sub.get_name());
        for example in help.lines().filter(|line| line.starts_with("  attache ")) {
            // Up to a pipe or the next command. Of a quoted value, the first word will do.
            let mut words: Vec<_> = example.split_whitespace().take_while(|word| !["|", "&&"].contains(word)).collect();
            words.truncate(words.iter().position(|word| word.starts_with('\'')).map_or(usize::MAX, |at| at + 1));
            Cli::command().try_get_matches_from(words).unwrap_or_else(|error| panic!("{example}: {error}"));
        }
    }
}

#[test]
fn the_runbook_explains_every_condition_and_finding() {
    let listed =
        &first_cells("docs/runbook.md", "Conditions") | &first_cells("docs/runbook.md", "Findings of `doctor`");
    assert_eq!(listed, crate::report::findings::names().collect());
}

#[test]
fn every_alert_links_to_its_own_section_of_the_runbook() {
    let rules: serde_json::Value = serde_saphyr::from_str(&read_doc("example/monitoring/alerts.yml")).unwrap();
    let mut alerts = Vec::new();
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        let name = rule["alert"].as_str().unwrap();
        assert_eq!(rule["annotations"]["runbook_url"], format!("docs/runbook.md#{}", name.to_lowercase()));
        alerts.push(name);
    }
    let runbook = read_doc("docs/runbook.md");
    assert_eq!(runbook.lines().filter_map(|line| line.strip_prefix("### ")).collect::<Vec<_>>(), alerts);
}
