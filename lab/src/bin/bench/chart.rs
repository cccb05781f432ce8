//! Draws the headline case as a bar chart in SVG.

use crate::case::{Case, Move};
use crate::results::{Results, Spread, rounded};

const WIDTH: f64 = 720.0;
const LABELS: f64 = 150.0;
const LONGEST_BAR: f64 = 500.0;
const ROW: f64 = 22.0;

pub fn render(results: &Results) -> String {
    let bars = |(change, contenders): (Move, Vec<_>)| {
        let timed = |&contender| Some((contender, results.get(Case::Move(change, contender), "move_s")?));
        (change.server, contenders.iter().filter_map(timed).collect::<Vec<_>>())
    };
    let is_headline = |(change, _): &(Move, _)| *change == Move::headline(change.server);
    let groups: Vec<_> = Move::all().into_iter().filter(is_headline).map(bars).collect();
    let longest = groups.iter().flat_map(|(_, bars)| bars).map(|(_, time)| time.most).fold(f64::EPSILON, f64::max);
    let title = "Seconds to go from 3 to 4 primaries with 1,000,000 keys (median and range)";
    let (mut y, mut shapes) = (26.0, vec![format!("<title>{title}</title>"), heading(26.0, title)]);
    for (server, bars) in groups.iter().filter(|(_, bars)| !bars.is_empty()) {
        y += ROW * 1.5;
        shapes.push(heading(y, &server.to_string()));
        for (contender, time) in bars {
            y += ROW;
            let colour = if contender.is_attache() { "#0b6bcb" } else { "#a9b1ba" };
            shapes.push(bar(y, contender.label(), colour, *time, LONGEST_BAR / longest));
        }
    }
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
{}
</svg>
"##,
        y + ROW,
        shapes.join("\n")
    )
}

fn heading(y: f64, text: &str) -> String {
    format!(r#"<text x="12" y="{y}" font-weight="bold">{text}</text>"#)
}

fn bar(y: f64, label: &str, colour: &str, time: Spread, scale: f64) -> String {
    let (least, most) = (LABELS + time.least * scale, LABELS + time.most * scale);
    [
        format!(r#"<text x="24" y="{y}">{label}</text>"#),
        format!(
            r#"<rect x="{LABELS}" y="{}" width="{:.1}" height="15" fill="{colour}"/>"#,
            y - 12.0,
            time.median * scale
        ),
        format!(r##"<path d="M{least:.1} {}H{most:.1}" stroke="#000"/>"##, y - 4.5),
        format!(r#"<text x="{:.1}" y="{y}">{}</text>"#, most + 6.0, rounded(time.median)),
    ]
    .concat()
}
