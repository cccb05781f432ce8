//! The results as Markdown tables.

use crate::case::{Case, Contender, MILLION, Move};
use crate::results::{Results, rounded};

pub fn render(results: &Results) -> String {
    let mut lines = vec![
        "Medians, with the range of the runs.\n".to_owned(),
        "| move | server | mover | runs | seconds | × redis-cli | × tuned | round trip, ms | before the move, s | client p99, ms \
         | longest, ms | errors | leader's peak, MB |"
            .to_owned(),
        "|---".repeat(13) + "|",
    ];
    for (change, contenders) in Move::all() {
        lines.extend(contenders.iter().filter_map(|&contender| move_row(results, change, contender)));
    }
    lines.push("\n| case | figure | runs | value |\n|---|---|---|---|".to_owned());
    for case in Case::besides_moves() {
        let figures = results.of(case).into_iter();
        lines.extend(figures.map(|(figure, spread)| format!("| {case} | {figure} | {} | {spread} |", spread.runs)));
    }
    let cases = Case::all();
    let run = cases.iter().filter(|&&case| !results.of(case).is_empty()).count();
    lines.push(format!("\n{run} of {} cases have been run.\n", cases.len()));
    lines.join("\n")
}

fn move_row(results: &Results, change: Move, contender: Contender) -> Option<String> {
    let figures = results.of(Case::Move(change, contender));
    let time = figures.get("move_s")?;
    let times = |peer| results.get(Case::Move(change, peer), "move_s").map(|peer| rounded(peer.median / time.median));
    let Move { from, to, keys, setting, server } = change;
    let mut cells = vec![
        format!("{from}→{to}, {} M keys, {setting}", keys / MILLION),
        server.to_string(),
        contender.label().to_owned(),
        time.runs.to_string(),
        time.to_string(),
    ];
    cells.extend([Contender::Cli, Contender::Tuned].map(|peer| times(peer).unwrap_or_default()));
    let others = ["round_trip_ms", "before_s", "p99_ms", "longest_ms", "errors", "peak_mb"];
    cells.extend(others.map(|name| figures.get(name).map(ToString::to_string).unwrap_or_default()));
    Some(format!("| {} |", cells.join(" | ")))
}
