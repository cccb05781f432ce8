//! Terminal output. It survives a closed pipe, honours `NO_COLOR`, and keeps others' text from steering the terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};
use clap::builder::FalseyValueParser;
use clap::builder::styling::{AnsiColor, Style};
use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use crate::model::{Condition, Severity};
use crate::report::{self, Cause};

#[derive(clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long, env = "ATTACHE_JSON", value_parser = FalseyValueParser::new())]
    pub json: bool,
}

impl Format {
    /// Prints `value` as JSON, or else the text.
    pub fn print(&self, value: &impl Serialize, text: impl FnOnce() -> Text) -> Result<()> {
        print(&if self.json { serde_json::to_string_pretty(value)? + "\n" } else { text().finish() })
    }
}

/// Writes to standard output, and tells whether anybody still reads it.
pub fn offer(text: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write to standard output"),
    }
}

/// Writes to standard output. A reader that has left is no error, so the exit status keeps its meaning.
pub fn print(text: &str) -> Result<()> {
    offer(text).map(drop)
}

/// Writes one line to standard output.
pub fn say(line: impl Display) -> Result<()> {
    print(&(plain(line) + "\n"))
}

/// Writes one line to standard error.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", plain(line));
}

/// The text on one line, with its control characters spelt out.
pub fn plain(text: impl Display) -> String {
    let mut plain = String::new();
    for character in text.to_string().chars() {
        if character.is_control() { plain.extend(character.escape_default()) } else { plain.push(character) }
    }
    plain
}

/// Whether `stream` is a terminal that can move its cursor.
pub fn is_screen(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// Lines for standard output.
#[derive(Default)]
pub struct Text(String);

impl Text {
    pub fn line(&mut self, line: impl Display) {
        self.0 += &plain(line);
        self.0.push('\n');
    }

    /// One empty line between two parts.
    pub fn gap(&mut self) {
        if !self.0.is_empty() && !self.0.ends_with("\n\n") {
            self.0.push('\n');
        }
    }

    /// A line whose first words stand out.
    pub fn headed(&mut self, colour: AnsiColor, head: impl Display, rest: impl Display) {
        let coloured = is_screen(&io::stdout()) && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let style = if coloured { colour.on_default().bold() } else { Style::new() };
        self.0 += &format!("{style}{}{style:#}", plain(head));
        self.line(rest);
    }

    /// Something that is amiss, with its remedy below it.
    pub fn problem(&mut self, severity: Severity, name: impl Display, sentence: &str, remedy: &str) {
        let (colour, word) = match severity {
            Severity::Blocking => (AnsiColor::Red, "blocking"),
            Severity::Warning => (AnsiColor::Yellow, "warning"),
        };
        self.headed(colour, format!("{word} {name}:"), format!(" {sentence}"));
        self.line(format!("  {remedy}."));
    }

    /// Each cause with its remedy, and then its effects.
    pub fn conditions(&mut self, conditions: &[Condition]) {
        for Cause { root, effects } in report::causes(conditions) {
            self.problem(root.severity, root.reason, &root.sentence(), &root.remedy);
            for effect in effects {
                let remedy = report::own_remedy(effect).map(|remedy| format!(" {remedy}.")).unwrap_or_default();
                self.line(format!("  - {}: {}{remedy}", effect.reason, effect.sentence()));
            }
        }
    }

    /// Aligned columns without borders, so that each row is one line for `grep`. A heading that starts with `>` is
    /// aligned to the right, and a column with nothing in it is left out.
    pub fn table<const N: usize>(&mut self, headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
        let rows: Vec<_> = rows.into_iter().collect();
        let used: Vec<_> = (0..N).filter(|&column| rows.iter().any(|row| !row[column].is_empty())).collect();
        if used.is_empty() {
            return;
        }
        let mut table = Table::new();
        table.load_preset(presets::NOTHING);
        table.set_header(used.iter().map(|&column| headings[column].trim_start_matches('>')));
        table.add_rows(rows.iter().map(|row| used.iter().map(|&column| plain(&row[column]))));
        for (column, &position) in table.column_iter_mut().zip(&used) {
            column.set_padding((0, 2));
            if headings[position].starts_with('>') {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        self.0 += &table.trim_fmt();
        self.0.push('\n');
    }

    pub fn finish(self) -> String {
        self.0
    }
}

/// The value, or an empty cell.
pub fn cell(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
