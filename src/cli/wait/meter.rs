//! Shows a wait on standard error: a progress bar on a terminal, and plain lines elsewhere.

use std::io;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::cli::output;
use crate::model::Progress;
use crate::report;

/// The least time between two lines that differ only in their figures.
const FIGURES_EVERY: Duration = Duration::from_secs(2);

pub struct Meter {
    bar: Option<ProgressBar>,
    started: Instant,
    /// What the last plain line said, with and without its figures, and when.
    last: Option<(String, String, Instant)>,
}

impl Meter {
    pub fn new() -> Self {
        let bar = output::is_screen(&io::stderr()).then(ProgressBar::new_spinner);
        Self { bar, started: Instant::now(), last: None }
    }

    pub fn show(&mut self, state: &str, progress: Option<&Progress>) {
        let figures = progress.map(report::progress);
        if let Some(bar) = &self.bar {
            let template = match progress {
                Some(_) => "{spinner} {elapsed} {msg}\n{wide_bar} {percent:>3}%\n{prefix}",
                None => "{spinner} {elapsed} {msg}",
            };
            bar.set_style(ProgressStyle::with_template(template).expect("the templates are valid"));
            bar.set_length(progress.map_or(0, |progress| progress.slots_total));
            bar.set_position(progress.map_or(0, |progress| progress.slots_done));
            bar.set_prefix(figures.unwrap_or_default());
            bar.set_message(output::plain(state));
            return bar.tick();
        }
        let line = figures.map_or_else(|| state.to_owned(), |figures| format!("{state} ({figures})"));
        let news = |(last_line, last_state, at): &(String, String, Instant)| {
            last_state != state || (*last_line != line && at.elapsed() >= FIGURES_EVERY)
        };
        if self.last.as_ref().is_none_or(news) {
            output::note(format!("[{:>3}s] {line}", self.started.elapsed().as_secs()));
            self.last = Some((line, state.to_owned(), Instant::now()));
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}
