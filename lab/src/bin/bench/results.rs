//! The file of runs, one line each, and their medians.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::case::Case;

/// What one run measured, by name. Each name ends in its unit.
pub type Figures = BTreeMap<String, f64>;

pub fn figures<const N: usize>(named: [(&str, f64); N]) -> Figures {
    named.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

#[derive(Serialize, Deserialize)]
struct Run {
    case: String,
    figures: Figures,
}

pub struct Results {
    path: PathBuf,
    runs: Vec<Run>,
}

/// One figure over all runs of a case.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub runs: usize,
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl Results {
    pub fn open(path: PathBuf) -> Result<Self> {
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            text => text?,
        };
        let runs = text.lines().map(serde_json::from_str).collect::<Result<_, _>>();
        Ok(Self { runs: runs.with_context(|| format!("reading {}; delete it to start afresh", path.display()))?, path })
    }

    pub fn add(&mut self, case: &Case, figures: Figures) -> Result<()> {
        let run = Run { case: case.to_string(), figures };
        writeln!(File::options().create(true).append(true).open(&self.path)?, "{}", serde_json::to_string(&run)?)?;
        self.runs.push(run);
        Ok(())
    }

    /// All figures of a case; none if it was never run.
    pub fn of(&self, case: Case) -> BTreeMap<&str, Spread> {
        let (name, mut values) = (case.to_string(), BTreeMap::<&str, Vec<f64>>::new());
        for (figure, value) in self.runs.iter().filter(|run| run.case == name).flat_map(|run| &run.figures) {
            values.entry(figure).or_default().push(*value);
        }
        values.into_iter().map(|(figure, values)| (figure, Spread::of(values))).collect()
    }

    pub fn get(&self, case: Case, figure: &str) -> Option<Spread> {
        self.of(case).remove(figure)
    }
}

impl Spread {
    fn of(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let runs = values.len();
        Self {
            runs,
            least: values[0],
            median: values[(runs - 1) / 2].midpoint(values[runs / 2]),
            most: values[runs - 1],
        }
    }
}

/// The median, and the range where there is one.
impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [least, median, most] = [self.least, self.median, self.most].map(rounded);
        if least == most { write!(f, "{median}") } else { write!(f, "{median} ({least}–{most})") }
    }
}

/// With about three digits.
pub fn rounded(value: f64) -> String {
    let decimals = if value >= 100.0 || value == 0.0 {
        0
    } else if value >= 10.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::Spread;

    #[test]
    fn a_spread_shows_the_median_and_the_range() {
        assert_eq!(Spread::of(vec![30.0, 1.0, 2.0]).to_string(), "2.00 (1.00–30.0)");
        assert_eq!(Spread::of(vec![400.0, 100.0]).to_string(), "250 (100–400)");
        assert_eq!(Spread::of(vec![0.5]).to_string(), "0.50");
    }
}
