//! The chart of the performance page: a few common cases of each NIC, as bars.

use super::{DataRow, Nic, Report};

const CASES: [&str; 8] = [
    "post_send write",
    "post_send write, 16 a call",
    "post_send send, 32 B inline",
    "wr_* write",
    "post_recv",
    "poll_cq write",
    "poll_cq write, 16 a call",
    "poll_cq empty",
];
const SERIES: [(&str, &str); 3] = [("stock", "#8c959f"), ("ferroce", "#c2410c"), ("floor", "#0969da")];
const TOP: usize = 44;
const LABEL_WIDTH: usize = 180;
const BAR_WIDTH: usize = 220;
const PANEL_WIDTH: usize = LABEL_WIDTH + BAR_WIDTH + 40;
const ROW_HEIGHT: usize = 36;
const PANEL_HEIGHT: usize = 34 + CASES.len() * ROW_HEIGHT;

fn shown(nic: &Nic) -> impl Iterator<Item = &DataRow> {
    CASES.iter().filter_map(|name| nic.data.iter().find(|row| row.name == *name))
}

fn text(x: usize, y: usize, style: &str, words: &str) -> String {
    format!("<text x=\"{x}\" y=\"{y}\" {style}>{words}</text>\n")
}

fn bar(x: usize, y: usize, length: usize, colour: &str) -> String {
    format!("<rect x=\"{x}\" y=\"{y}\" width=\"{length}\" height=\"9\" fill=\"{colour}\"/>\n")
}

pub fn draw(report: &Report) -> String {
    let (width, height) = (2 * PANEL_WIDTH, TOP + report.nics.len().div_ceil(2) * PANEL_HEIGHT);
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" font-family=\"sans-serif\" \
         font-size=\"11\">\n<rect width=\"{width}\" height=\"{height}\" fill=\"white\"/>\n"
    );
    svg += &text(12, 24, "font-size=\"14\"", "CPU time per request or completion, in ns (less is better)");
    for (index, (name, colour)) in SERIES.iter().enumerate() {
        let x = width - 260 + index * 84;
        svg += &(bar(x, 16, 16, colour) + &text(x + 22, 24, "", name));
    }
    let longest =
        report.nics.iter().flat_map(shown).map(|row| row.stock_ns.max(row.ferroce_ns)).fold(1.0, f64::max);
    for (index, nic) in report.nics.iter().enumerate() {
        let (x, top) = (index % 2 * PANEL_WIDTH + LABEL_WIDTH, TOP + index / 2 * PANEL_HEIGHT);
        svg += &text(x, top + 12, "font-size=\"14\" font-weight=\"bold\"", &nic.name);
        for (line, row) in shown(nic).enumerate() {
            let y = top + 22 + line * ROW_HEIGHT;
            svg += &text(x - 8, y + 18, "text-anchor=\"end\"", &row.name);
            for (series, ns) in [row.stock_ns, row.ferroce_ns].into_iter().chain(row.floor_ns).enumerate() {
                let (y, length) = (y + series * 10, (ns / longest * BAR_WIDTH as f64).ceil() as usize);
                svg += &bar(x, y, length, SERIES[series].1);
                svg += &text(x + length + 4, y + 8, "font-size=\"9\"", &format!("{ns:.1}"));
            }
        }
    }
    svg + "</svg>\n"
}
