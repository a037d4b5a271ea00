//! Owns the terminal while `top` runs, and gives it back as it was.

use std::thread;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use tokio::sync::mpsc;

use super::feed::Feed;
use super::screen::Screen;
use crate::failure::{Failure, Result};
use crate::signals::interruption;

pub async fn run(feed: Feed) -> Result {
    let interruption = interruption()?;
    let mut terminal = ratatui::try_init()
        .map_err(|cause| Failure::Failed(format!("cannot use the terminal: {cause}")))?;
    let ended = tokio::select! {
        ended = show(&mut terminal, feed) => ended,
        () = interruption => Ok(()),
    };
    let _ = ratatui::try_restore();
    ended
}

async fn show(terminal: &mut DefaultTerminal, mut feed: Feed) -> Result {
    let mut screen = Screen::new(std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()));
    let mut events = events();
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        tokio::select! {
            update = feed.recv() => match update {
                Some(update) => screen.update(update),
                None => return Ok(()),
            },
            event = events.recv() => match event {
                Some(Event::Key(key)) if is_quit(key) => return Ok(()),
                Some(Event::Key(key)) => screen.press(key.code),
                // After a resize, drawing is all that is needed.
                Some(_) => {}
                None => return Ok(()),
            },
        }
    }
}

fn is_quit(key: KeyEvent) -> bool {
    key.code == KeyCode::Char('q')
        || (key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL)
}

/// Reads the terminal's events on a thread. The channel closes when the terminal does.
fn events() -> mpsc::Receiver<Event> {
    let (sender, events) = mpsc::channel(16);
    let forward = move |event| sender.blocking_send(event).is_ok();
    thread::spawn(move || while event::read().is_ok_and(&forward) {});
    events
}
