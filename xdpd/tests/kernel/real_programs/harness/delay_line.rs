//! A link that delays every frame. It runs in user space, since not every kernel has netem.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use xdpd_lab::{Lab, Namespace, Peer, Wire, run};

/// The line stops after this time, even if its test hangs.
const MAX_DURATION: Duration = Duration::from_secs(300);

pub struct DelayLine {
    /// The machine at the far end.
    pub far: Peer,
    is_over: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
    _middle: Peer,
}

impl DelayLine {
    /// Like [`Lab::peer`] in the namespace `near`, but the link has this round-trip time.
    pub fn new(lab: &Lab, near: &Namespace, number: u8, round_trip: Duration) -> Self {
        // Both veth pairs have the same addresses, so frames can be copied between them unchanged.
        let middle = near.inside(|| lab.peer(number));
        let far = middle.namespace.inside(|| lab.peer(number));
        let is_over = Arc::new(AtomicBool::new(false));
        let mut threads = Vec::new();
        middle.namespace.inside(|| {
            for [from, to] in [["wire", &far.device], [&far.device, "wire"]] {
                run(&format!("ip address flush dev {from}"));
                // GRO would merge frames into ones that are too large to send on.
                run(&format!("ethtool -K {from} gro off"));
                let (from, to) = (Wire::open(from).listening(), Wire::open(to));
                threads.extend(carry(from, to, round_trip / 2, &is_over));
            }
        });
        Self { far, is_over, threads, _middle: middle }
    }
}

impl Drop for DelayLine {
    /// Waits for the frames that are under way, so that none is sent on a device that is gone.
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn carry(from: Wire, to: Wire, delay: Duration, is_over: &Arc<AtomicBool>) -> [JoinHandle<()>; 2] {
    let (is_over, start) = (Arc::clone(is_over), Instant::now());
    let (entrance, exit) = mpsc::channel();
    let receiver = thread::spawn(move || {
        while !is_over.load(Relaxed) && start.elapsed() < MAX_DURATION {
            if let Some(frame) = from.receive(Duration::from_millis(100)) {
                entrance.send((Instant::now() + delay, frame)).unwrap();
            }
        }
    });
    let sender = thread::spawn(move || {
        for (due, frame) in exit {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.send([frame]);
        }
    });
    [receiver, sender]
}
