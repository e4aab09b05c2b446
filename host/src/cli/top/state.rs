//! What the screen of `amqplug top` shows, and how keys and samples change that.

use std::collections::{HashMap, VecDeque};

use clap::ValueEnum;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::views::{Interval, Sample, Sheet, View};

/// Samples in the graphs at the top, and in that of a row.
const LONG_TREND: usize = 300;
pub const ROW_TREND: usize = 12;
const PAGE: usize = 10;

pub type Trend = VecDeque<f64>;

pub struct State {
    view: View,
    column: Option<usize>,
    reversed: bool,
    first_row: usize,
    before: Option<Sample>,
    now: Sample,
    sheet: Sheet,
    /// Published, delivered and connects.
    totals: [Trend; 3],
    rows: HashMap<(View, String), Trend>,
    error: Option<String>,
}

fn extend(trend: &mut Trend, value: f64, most: usize) {
    trend.push_back(value);
    trend.drain(..trend.len().saturating_sub(most));
}

impl State {
    pub fn new(view: View, now: Sample) -> Self {
        let (totals, rows, sheet) = (Default::default(), HashMap::new(), view.sheet(&now, &now));
        let mut state = Self {
            view,
            column: None,
            reversed: false,
            first_row: 0,
            before: None,
            now,
            sheet,
            totals,
            rows,
            error: None,
        };
        state.arrange();
        state
    }

    pub fn view(&self) -> View {
        self.view
    }

    pub fn order(&self) -> (Option<usize>, bool) {
        (self.column, self.reversed)
    }

    pub fn first_row(&self) -> usize {
        self.first_row
    }

    pub fn sample(&self) -> &Sample {
        &self.now
    }

    pub fn sheet(&self) -> &Sheet {
        &self.sheet
    }

    pub fn totals(&self) -> &[Trend; 3] {
        &self.totals
    }

    pub fn trend(&self, row: &str) -> Option<&Trend> {
        self.rows.get(&(self.view, row.into()))
    }

    /// Why the last sample failed.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    pub fn take(&mut self, sample: anyhow::Result<Sample>) {
        self.error = sample.as_ref().err().map(|error| format!("{error:#}"));
        let Ok(sample) = sample else { return };
        let before = std::mem::replace(&mut self.now, sample);
        // Another process counts from zero.
        self.before = Some(before).filter(|it| it.overview.status.pid == self.now.overview.status.pid);
        if let Some(before) = &self.before {
            let (interval, mut rows) = (Interval::between(before, &self.now), HashMap::new());
            let counts = |it: &Sample| {
                [it.overview.status.published, it.overview.status.delivered, it.overview.status.clients_accepted]
            };
            for ((trend, now), before) in self.totals.iter_mut().zip(counts(&self.now)).zip(counts(before)) {
                extend(trend, interval.rate(now.saturating_sub(before)), LONG_TREND);
            }
            for &view in View::value_variants() {
                for row in view.sheet(before, &self.now).rows {
                    let key = (view, row.id);
                    let mut trend = self.rows.remove(&key).unwrap_or_default();
                    extend(&mut trend, row.activity, ROW_TREND);
                    rows.insert(key, trend);
                }
            }
            self.rows = rows;
        }
        self.arrange();
    }

    /// False to quit.
    pub fn press(&mut self, key: KeyEvent) -> bool {
        let (views, columns) = (View::value_variants(), self.sheet.columns.len());
        let place = views.iter().position(|&view| view == self.view).unwrap_or(0);
        match key.code {
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => return false,
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Char(digit @ '1'..='5') => self.show(views[digit as usize - '1' as usize]),
            KeyCode::Tab => self.show(views[(place + 1) % views.len()]),
            KeyCode::BackTab => self.show(views[(place + views.len() - 1) % views.len()]),
            KeyCode::Right | KeyCode::Char('s' | '>') => {
                self.column = Some(self.column.map_or(0, |at| at + 1)).filter(|&at| at < columns)
            }
            KeyCode::Left | KeyCode::Char('<') => self.column = self.column.unwrap_or(columns).checked_sub(1),
            KeyCode::Char('r') => self.reversed = !self.reversed,
            KeyCode::Down | KeyCode::Char('j') => self.first_row += 1,
            KeyCode::Up | KeyCode::Char('k') => self.first_row = self.first_row.saturating_sub(1),
            KeyCode::PageDown => self.first_row += PAGE,
            KeyCode::PageUp => self.first_row = self.first_row.saturating_sub(PAGE),
            KeyCode::Home => self.first_row = 0,
            _ => {}
        }
        self.arrange();
        true
    }

    fn show(&mut self, view: View) {
        (self.view, self.column, self.reversed, self.first_row) = (view, None, false, 0);
    }

    fn arrange(&mut self) {
        self.sheet = self.view.sheet(self.before.as_ref().unwrap_or(&self.now), &self.now);
        self.sheet.sort(self.column, self.reversed);
        self.first_row = self.first_row.min(self.sheet.rows.len().saturating_sub(1));
    }
}
