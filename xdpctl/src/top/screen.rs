//! Draws `top`.

use std::collections::{HashMap, VecDeque};

use itertools::Itertools;
use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style};
use ratatui::text::{Line, Span};
use ratatui::widgets::Paragraph;

use super::feed::Update;
use super::layout::{VICTIMS, arrange, fit, natural_width, widths};
use super::rates::{Attack, Rates};
use super::table::{Cell, Row, Table};
use crate::output::plain;
use crate::words::abbreviate;

const KEYS: &str = "1-9,v zoom  0 all  p pause  q quit";
const MAX_ATTACKS: usize = 3;
const HISTORY: usize = 512;
/// The character █ is left out, so that the sparklines of neighbouring rows do not touch.
const BARS: [char; 8] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇'];

#[derive(Default)]
pub struct Screen {
    has_color: bool,
    rates: Option<Box<Rates>>,
    /// Packet rates by interface and action, the newest first.
    history: HashMap<[String; 2], VecDeque<f64>>,
    is_disconnected: bool,
    is_paused: bool,
    zoomed: Option<usize>,
}

impl Screen {
    pub fn new(has_color: bool) -> Self {
        Self { has_color, ..Self::default() }
    }

    pub fn update(&mut self, update: Update) {
        self.is_disconnected = matches!(update, Update::Disconnected);
        if let Update::Rates(rates) = update
            && !self.is_paused
        {
            let mut earlier = std::mem::take(&mut self.history);
            for row in &rates.tables[0].rows {
                let mut history = earlier.remove(&series(row)).unwrap_or_default();
                history.push_front(row.rate);
                history.truncate(HISTORY);
                self.history.insert(series(row), history);
            }
            self.rates = Some(rates);
        }
    }

    pub fn press(&mut self, key: KeyCode) {
        match key {
            KeyCode::Char('p' | ' ') => self.is_paused = !self.is_paused,
            KeyCode::Char('0') | KeyCode::Esc => self.zoomed = None,
            KeyCode::Char(digit @ '1'..='9') => {
                let chosen = Some(digit as usize - '1' as usize);
                self.zoomed = chosen.filter(|_| chosen != self.zoomed);
            }
            KeyCode::Char('v') => {
                self.zoomed = Some(VICTIMS).filter(|_| self.zoomed != Some(VICTIMS))
            }
            _ => {}
        }
    }

    pub fn draw(&self, frame: &mut Frame) {
        let lines = self.banner();
        let parts =
            [Constraint::Length(1), Constraint::Length(lines.len() as u16), Constraint::Fill(1)];
        let [heading, banner, body] = Layout::vertical(parts).areas(frame.area());
        frame.render_widget(self.heading(heading.width.into()), heading);
        frame.render_widget(Paragraph::new(lines), banner);
        let Some(rates) = &self.rates else { return };
        let places =
            self.zoomed.map_or_else(|| arrange(&rates.tables, body), |index| vec![(index, body)]);
        for (index, place) in places {
            let lines = self.table(index, &rates.tables[index], place);
            frame.render_widget(Paragraph::new(lines), place);
        }
    }

    fn color(&self, color: Color) -> Style {
        if self.has_color { Style::new().fg(color) } else { Style::new() }
    }

    fn heading(&self, width: usize) -> Line<'static> {
        let totals = self.rates.as_ref().map(|rates| {
            format!("  {} pkt/s  {} bit/s", abbreviate(rates.packets), abbreviate(rates.bits))
        });
        let state = if self.is_paused { "  PAUSED" } else { "" };
        let text = format!("xdpd{}{state}", totals.unwrap_or_default());
        let room = width.saturating_sub(text.len());
        let keys = if room > KEYS.len() { fit(KEYS, room, true) } else { String::new() };
        Line::from(vec![Span::styled(text, Style::new().bold()), Span::raw(keys)])
    }

    /// Alarms are in reverse video and in words, so that they need no colour.
    fn banner(&self) -> Vec<Line<'static>> {
        let alarm = |text: String, color| Line::styled(text, self.color(color).bold().reversed());
        if self.is_disconnected {
            let text = "xdpd is unreachable; waiting for it. These rates are old.";
            return vec![alarm(text.into(), Color::Yellow)];
        }
        let Some(rates) = &self.rates else {
            return vec![Line::raw("Waiting for the first reading.")];
        };
        let attacks = rates.attacks.iter().take(MAX_ATTACKS);
        let headline = |attack: &Attack| {
            let mark = if attack.is_sure { "" } else { "?" };
            let victim =
                if attack.destination.is_empty() { &attack.interface } else { &attack.destination };
            plain(&format!("ATTACK{mark} on {victim}: {}", attack.summary))
        };
        let mut alarms: Vec<_> = attacks.map(headline).collect();
        if rates.lost > 0.0 {
            let (lost, share) =
                (abbreviate(rates.lost), 100.0 * rates.lost / rates.redirects.max(rates.lost));
            alarms.push(format!(
                "LOSS AFTER REDIRECT: {lost} pkt/s, {share:.1}% of redirects. Run xdpctl doctor."
            ));
        }
        if alarms.is_empty() {
            let loss = if rates.redirects > 0.0 { " No loss after redirect." } else { "" };
            return vec![Line::styled(format!("No attack found.{loss}"), self.color(Color::Green))];
        }
        alarms.into_iter().map(|text| alarm(text, Color::Red)).collect()
    }

    fn table(&self, index: usize, table: &Table, place: Rect) -> Vec<Line<'static>> {
        let (width, room) = (usize::from(place.width), usize::from(place.height).saturating_sub(1));
        let mut widths = widths(table);
        let spare = width as isize - natural_width(table) as isize;
        let is_text = |column: usize| {
            table.rows.first().map_or(column == 0, |row| matches!(row.cells[column], Cell::Text(_)))
        };
        // If space is short, cut the widest text column. Otherwise widen the first column.
        if spare < 0 {
            let texts = (0..widths.len()).filter(|&column| is_text(column));
            let widest = texts.max_by_key(|&column| widths[column]).unwrap_or(0);
            widths[widest] = widths[widest].saturating_add_signed(spare).max(8);
        } else if !matches!(index, 0 | 7 | 8 | VICTIMS) {
            widths[0] += (spare as usize).min(24);
        }
        let join = |cells: Vec<String>| {
            let cells = cells.iter().zip(&widths).enumerate();
            cells.map(|(column, (text, &width))| fit(text, width, !is_text(column))).join(" ")
        };

        let mut titles: Vec<String> = table.columns.iter().map(|column| column.0.into()).collect();
        let key = if index == VICTIMS { "v".into() } else { (index + 1).to_string() };
        titles[0] = format!("{key} {}", titles[0]);
        if table.rows.len() > room {
            titles[0] += &format!(" +{}", table.rows.len() - room);
        }
        let history = if index == 0 { "  HISTORY" } else { "" };
        let header = format!("{:<width$}", join(titles) + history);
        let mut lines = vec![Line::styled(header, self.color(Color::Cyan).reversed())];
        for row in table.rows.iter().take(room) {
            let mut cells: Vec<String> = row.cells.iter().map(Cell::short).collect();
            cells[0].insert_str(0, if row.is_losing { "! " } else { "  " });
            let style = if row.is_losing { self.color(Color::Red).bold() } else { Style::new() };
            let mut line = Line::from(Span::styled(join(cells), style));
            if index == 0 {
                line.push_span(self.sparkline(row, width.saturating_sub(line.width() + 2)));
            }
            lines.push(line);
        }
        if table.rows.is_empty() {
            lines.push(Line::styled("  none", Style::new().dim()));
        }
        lines
    }

    /// The newest reading is on the right, and each sparkline is scaled to its own peak.
    fn sparkline(&self, row: &Row, width: usize) -> Span<'static> {
        let key = series(row);
        let shown =
            || self.history.get(&key).into_iter().flat_map(|rates| rates.iter().take(width).rev());
        let peak = shown().copied().fold(f64::MIN_POSITIVE, f64::max);
        let bars: String = shown().map(|rate| BARS[(rate / peak * 7.0).ceil() as usize]).collect();
        let color = match key[1].as_str() {
            "pass" => Color::Green,
            "drop" => Color::Yellow,
            "aborted" => Color::Red,
            _ => Color::Blue,
        };
        Span::styled(format!("  {bars:>width$}"), self.color(color))
    }
}

fn series(row: &Row) -> [String; 2] {
    [row.cells[0].full(), row.cells[1].full()]
}
