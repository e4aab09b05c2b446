//! `amqplug top` on a terminal.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use ratatui::crossterm::event::{self, Event};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Paragraph, Row, Sparkline, Table, Tabs};
use ratatui::{DefaultTerminal, Frame};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::Args;
use super::state::{ROW_TREND, State, Trend};
use super::views::{Cell, Sample, View};
use crate::cli::status;
use crate::cli::table::{cell, size};
use crate::logging::escape;

const SIGNAL_POLL: Duration = Duration::from_millis(100);
const WIDEST_TEXT: usize = 40;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// On a lower screen the table needs the room of the graphs.
const LEAST_HEIGHT_FOR_GRAPHS: u16 = 18;
const HELP: &str = "q quit   1-5 or Tab view   ←→ sort   r reverse   ↑↓ scroll";

enum Input {
    Terminal(std::io::Result<Event>),
    Sample(Box<Result<Sample>>),
}

pub fn run(args: &Args, first: Sample) -> Result<()> {
    let is_ending = Arc::new(AtomicBool::new(false));
    // At SIGHUP there is no terminal left to restore.
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register(signal, is_ending.clone())?;
    }
    // Its drop prints to a terminal that may have gone, which panics.
    let mut terminal = ManuallyDrop::new(ratatui::try_init()?);
    let outcome = show(&mut terminal, args, first, &is_ending);
    terminal.show_cursor()?;
    ratatui::try_restore()?;
    outcome
}

fn show(terminal: &mut DefaultTerminal, args: &Args, first: Sample, is_ending: &AtomicBool) -> Result<()> {
    let mut state = State::new(args.view.unwrap_or(View::Logins), first);
    let (wants_clients, (sender, inputs)) = (Arc::new(AtomicBool::new(false)), mpsc::sync_channel(1));
    // Each has a thread, since a proxy can hang, and reading a terminal that has gone never returns.
    let (args, with_clients, keys) = (args.clone(), wants_clients.clone(), sender.clone());
    std::thread::spawn(move || while keys.send(Input::Terminal(event::read())).is_ok() {});
    std::thread::spawn(move || {
        std::thread::sleep(args.interval());
        while sender.send(Input::Sample(Box::new(args.sample(with_clients.load(Relaxed))))).is_ok() {
            std::thread::sleep(args.interval());
        }
    });
    terminal.draw(|frame| draw(frame, &state))?;
    while !is_ending.load(Relaxed) {
        wants_clients.store(state.view() == View::Clients, Relaxed);
        match inputs.recv_timeout(SIGNAL_POLL) {
            Ok(Input::Terminal(Ok(Event::Key(key)))) if !state.press(key) => break,
            Ok(Input::Terminal(event)) => drop(event?),
            Ok(Input::Sample(sample)) => state.take(*sample),
            Err(_) => continue,
        }
        terminal.draw(|frame| draw(frame, &state))?;
    }
    Ok(())
}

fn draw(frame: &mut Frame, state: &State) {
    let summary = summary(state);
    let graphs = if frame.area().height >= LEAST_HEIGHT_FOR_GRAPHS { 5 } else { 0 };
    let heights = [summary.len() as u16, graphs, 1].map(Constraint::Length);
    let [top, graphs, tabs, table, bottom] =
        Layout::vertical(heights.into_iter().chain([Constraint::Fill(1), Constraint::Length(1)])).areas(frame.area());
    frame.render_widget(Paragraph::new(summary), top);
    draw_graphs(frame, state.totals(), graphs);

    let views = View::value_variants();
    let titles = views.iter().enumerate().map(|(index, view)| format!("{} {view:?}", index + 1));
    frame.render_widget(Tabs::new(titles).select(views.iter().position(|&view| view == state.view())), tabs);
    draw_table(frame, state, table);
    let last_line = match state.error() {
        Some(error) => Line::from(escape(error).into_owned()).red().bold(),
        None => Line::from(HELP).dim(),
    };
    frame.render_widget(last_line, bottom);
}

fn summary(state: &State) -> Vec<Line<'static>> {
    let status = &state.sample().overview.status;
    let totals = format!(
        "{} clients ({} waiting for a broker), {} consumers, {} links, memory {} of {}",
        status.clients,
        status.held_clients,
        status.consumers,
        status.links,
        size(status.memory_bytes),
        size(status.memory_limit_bytes),
    );
    let upstreams = status.upstreams.iter().map(|upstream| {
        let color = match &*upstream.state {
            "up" => Color::Green,
            "down" => Color::Red,
            "idle" => Color::Reset,
            _ => Color::Yellow,
        };
        Span::from(format!("{} {} ({})  ", cell(&upstream.name), upstream.state, upstream.links)).fg(color)
    });
    let changes =
        status::changes(status).take(3).map(|(what, text)| Line::from(format!("{what} {}", escape(&text))).yellow());
    [Line::from(status::headline(status)).bold(), totals.into(), upstreams.collect()]
        .into_iter()
        .chain(changes)
        .collect()
}

fn draw_graphs(frame: &mut Frame, trends: &[Trend; 3], area: Rect) {
    let areas: [Rect; 3] = Layout::horizontal([Constraint::Fill(1); 3]).areas(area);
    let kinds = [("published", Color::Cyan), ("delivered", Color::Green), ("connects", Color::Magenta)];
    for ((trend, (name, color)), area) in trends.iter().zip(kinds).zip(areas) {
        let title = format!(" {name} {}/s ", Cell::Rate(trend.back().copied().unwrap_or(0.0)).text());
        let shown = trend.iter().skip(trend.len().saturating_sub(area.width.saturating_sub(2).into()));
        let graph = Sparkline::default().data(shown.map(|rate| rate.ceil() as u64)).style(color);
        frame.render_widget(graph.block(Block::bordered().title(title)), area);
    }
}

fn draw_table(frame: &mut Frame, state: &State, area: Rect) {
    let (sheet, (sorted_by, reversed)) = (state.sheet(), state.order());
    let shown: Vec<_> = sheet.rows.iter().skip(state.first_row()).take(area.height.into()).collect();
    let is_text = |column: usize| sheet.rows.first().is_none_or(|row| matches!(row.cells[column], Cell::Text(_)));
    let align =
        |column: usize, text: String| if is_text(column) { Line::from(text) } else { Line::from(text).right_aligned() };
    let heading = |(at, heading): (usize, &str)| match sorted_by {
        Some(column) if column == at => {
            align(at, format!("{heading}{}", if reversed == is_text(at) { "▼" } else { "▲" }))
        }
        _ => align(at, heading.into()),
    };
    let mut lines: Vec<Vec<Line>> = vec![sheet.columns.iter().map(|it| it.heading).enumerate().map(heading).collect()];
    lines.extend(shown.iter().map(|row| row.texts().iter().enumerate().map(|(at, it)| align(at, cell(it))).collect()));
    lines[0].push("TREND".into());
    for (line, row) in lines[1..].iter_mut().zip(&shown) {
        line.push(Line::from(state.trend(&row.id).map(bars).unwrap_or_default()).cyan());
    }
    let width = |column: usize| lines.iter().map(|line| line[column].width()).max().unwrap_or(0).min(WIDEST_TEXT);
    let widths = fitting((0..sheet.columns.len()).map(width).chain([ROW_TREND]), area.width);
    let mut rows = lines.into_iter().map(Row::new);
    let header = rows.next().unwrap_or_default().style(Style::new().reversed());
    let rows = rows.zip(&shown).map(|(line, row)| if row.stalled > 0 { line.red() } else { line });
    frame.render_widget(Table::new(rows, widths).header(header), area);
}

/// Columns that have no room are left out from the right, since a number that is cut would mislead.
fn fitting(widths: impl Iterator<Item = usize>, room: u16) -> Vec<u16> {
    let mut left = room;
    let mut fit = |width: u16| {
        let fits = width <= left || left == room;
        left = left.saturating_sub(width + 1);
        fits.then_some(width)
    };
    widths.map_while(|width| fit(width as u16)).collect()
}

fn bars(trend: &Trend) -> String {
    let most = trend.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    trend.iter().map(|&value| if value > 0.0 { BARS[(value / most * 7.0).round() as usize] } else { ' ' }).collect()
}
