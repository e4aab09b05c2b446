//! Figures as Markdown.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::plan::{Comparison, Table};

/// A table with more is printed with its columns as rows.
const MOST_COLUMNS: usize = 8;

pub struct Row {
    pub label: &'static str,
    /// For each column, a figure from each round.
    pub cells: Vec<Vec<f64>>,
}

fn sorted(figures: &[f64]) -> Vec<f64> {
    let mut figures = figures.to_vec();
    figures.sort_by(f64::total_cmp);
    figures
}

/// `figures` must not be empty.
pub fn median(figures: &[f64]) -> f64 {
    let figures = sorted(figures);
    f64::midpoint(figures[(figures.len() - 1) / 2], figures[figures.len() / 2])
}

/// The least figure that so many in a thousand do not exceed. `figures` must not be empty.
pub fn percentile(figures: &[f64], per_mille: usize) -> f64 {
    let rank = (figures.len() * per_mille).div_ceil(1000);
    sorted(figures)[rank.clamp(1, figures.len()) - 1]
}

/// Three significant digits, or all before the point.
fn rounded(figure: f64) -> String {
    let decimals = if figure.fract() == 0.0 { 0.0 } else { (2.0 - figure.abs().log10().floor()).clamp(0.0, 3.0) };
    format!("{figure:.0$}", decimals as usize)
}

fn cell(row: &Row, column: usize, comparison: Comparison) -> String {
    let figures = sorted(&row.cells[column]);
    let middle = median(&figures);
    if middle.is_nan() {
        return "n/a".to_owned();
    }
    let spread = format!("{} ({}–{})", rounded(middle), rounded(figures[0]), rounded(figures[figures.len() - 1]));
    match comparison {
        Comparison::RatioTo(base) if column > base => format!("{spread} **{:.2}×**", middle / median(&row.cells[base])),
        Comparison::DifferenceTo(base) if column > base => {
            format!("{spread} **{:+.2}**", middle - median(&row.cells[base]))
        }
        _ => spread,
    }
}

pub fn markdown(table: &Table, rows: &[Row]) -> String {
    let names: Vec<_> = table.columns.iter().map(|column| column.name.as_str()).collect();
    let corner = match table.comparison {
        Comparison::Absent => "Median (range)".to_owned(),
        Comparison::RatioTo(base) => format!("Median (range) **ratio to {}**", names[base]),
        Comparison::DifferenceTo(_) => "Median (range) **added**".to_owned(),
    };
    let labels: Vec<_> = rows.iter().map(|row| row.label).collect();
    let is_turned = names.len() > MOST_COLUMNS;
    let (across, down) = if is_turned { (labels, names) } else { (names, labels) };
    let mut text = format!("| {corner} | {} |\n|---|{}\n", across.join(" | "), "---|".repeat(across.len()));
    for (line, label) in down.iter().enumerate() {
        let places = (0..across.len()).map(|place| if is_turned { (place, line) } else { (line, place) });
        let cells: Vec<_> = places.map(|(row, column)| cell(&rows[row], column, table.comparison)).collect();
        let _ = writeln!(text, "| {label} | {} |", cells.join(" | "));
    }
    text
}

pub fn machine(rounds: usize) -> String {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let cores = std::thread::available_parallelism().map_or(0, usize::from);
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let haproxy = Command::new("haproxy").arg("-v").output().map(|output| output.stdout).unwrap_or_default();
    let haproxy = String::from_utf8_lossy(&haproxy);
    format!(
        "{}, {cores} cores shared by the load, the proxy and the broker; Linux {}; HAProxy {}; {rounds} rounds.\n",
        model.map_or("Unknown processor", |(_, model)| model),
        release.trim().split('-').next().unwrap_or_default(),
        haproxy.split([' ', '-']).nth(2).unwrap_or("missing"),
    )
}

/// Replaces what stands between `<!-- bench NAME -->` and the next `<!-- end -->`.
pub fn update_page(path: &Path, name: &str, text: &str) -> Result<()> {
    let page = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let page = splice(&page, name, text).with_context(|| format!("{} has no place for {name}", path.display()))?;
    Ok(fs::write(path, page)?)
}

fn splice(page: &str, name: &str, text: &str) -> Option<String> {
    let marker = format!("<!-- bench {name} -->");
    let (before, rest) = page.split_once(&marker)?;
    Some(format!("{before}{marker}\n\n{text}\n{}", &rest[rest.find("<!-- end -->")?..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_gives_the_median_the_range_and_the_comparison() {
        let row = Row { label: "", cells: vec![vec![f64::NAN], vec![0.2, 0.3], vec![1234.5, 0.5, 0.41234]] };
        assert_eq!(cell(&row, 0, Comparison::RatioTo(1)), "n/a");
        assert_eq!(cell(&row, 1, Comparison::RatioTo(1)), "0.250 (0.200–0.300)");
        assert_eq!(cell(&row, 2, Comparison::RatioTo(1)), "0.500 (0.412–1234) **2.00×**");
        assert_eq!(cell(&row, 2, Comparison::DifferenceTo(1)), "0.500 (0.412–1234) **+0.25**");
    }

    #[test]
    fn a_percentile_is_one_of_the_figures() {
        let figures: Vec<_> = (1..=4000).rev().map(f64::from).collect();
        assert_eq!([500, 990, 999].map(|per_mille| percentile(&figures, per_mille)), [2000.0, 3960.0, 3996.0]);
        assert_eq!(percentile(&[7.0], 999), 7.0);
    }

    #[test]
    fn only_the_named_part_of_a_page_is_replaced() {
        let page = "a <!-- bench x --> old <!-- end --> b <!-- bench y --> kept <!-- end -->";
        let updated = "a <!-- bench x -->\n\nnew\n\n<!-- end --> b <!-- bench y --> kept <!-- end -->";
        assert_eq!(splice(page, "x", "new\n").as_deref(), Some(updated));
        assert_eq!(splice(page, "z", "new\n"), None);
    }
}
