//! Queues the changes that replace tables. Only the first, whose turn it is, may swap them.
//!
//! That change's slow parts are built on another thread, and the change is attempted again after
//! each part. Single edits need no turn, and run between the attempts.

use std::collections::VecDeque;
use std::task::Poll;

use xdpd_dataplane::{BuildJob, BuiltParts, Wait};
use xdpd_policy::error::Result;

use crate::engine::coordinator::Engine;
use crate::engine::parts::Chore;

/// Sends the answer to the caller. It is called only after the turn has been cleaned up.
pub type Reply = Box<dyn FnOnce(&mut Engine) + Send>;
pub type Task = Box<dyn FnMut(&mut Engine) -> Poll<Reply> + Send>;

enum Turn {
    Working(Task),
    Settling(Reply),
}

/// What the first turn in the queue is waiting for.
#[derive(Default, PartialEq)]
enum Front {
    #[default]
    Ready,
    Building,
    AwaitsGrace,
}

#[derive(Default)]
pub struct Turns {
    queue: VecDeque<(Turn, Option<Chore>)>,
    front: Front,
}

impl Turns {
    pub fn push(&mut self, task: Task, chore: Option<Chore>) {
        self.queue.push_back((Turn::Working(task), chore));
    }

    pub fn has(&self, chore: Chore) -> bool {
        self.queue.iter().any(|turn| turn.1 == Some(chore))
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn can_advance(&self) -> bool {
        self.front == Front::Ready && !self.is_empty()
    }

    pub fn accept(&mut self, engine: &mut Engine, parts: Result<BuiltParts>) {
        engine.dataplane.accept(parts);
        self.front = Front::Ready;
    }

    /// Makes one attempt at the first turn. Returns a build job if the turn needs something built.
    pub fn advance(&mut self, engine: &mut Engine) -> Option<BuildJob> {
        let has_reaped = engine.dataplane.reap() || !engine.dataplane.has_retired();
        if self.front == Front::AwaitsGrace && has_reaped {
            self.front = Front::Ready;
        }
        let can_advance = self.can_advance();
        let (turn, chore) = self.queue.pop_front_if(|_| can_advance)?;
        let rest = engine.in_turn(|engine| attempt(turn, engine));
        self.queue.push_front((rest?, chore));
        match engine.dataplane.take_wait()? {
            Wait::Grace => self.front = Front::AwaitsGrace,
            Wait::Build(order) => {
                self.front = Front::Building;
                return Some(order);
            }
        }
        None
    }
}

/// Advances a turn, and returns what remains of it.
fn attempt(turn: Turn, engine: &mut Engine) -> Option<Turn> {
    let reply = match turn {
        Turn::Settling(reply) => reply,
        Turn::Working(mut task) => {
            let Poll::Ready(reply) = task(engine) else { return Some(Turn::Working(task)) };
            // Drop the task in the background: it may own a large list, which is slow to free.
            engine.dataplane.in_background(|| drop(task));
            reply
        }
    };
    if engine.settle().is_pending() {
        return Some(Turn::Settling(reply));
    }
    reply(engine);
    None
}
