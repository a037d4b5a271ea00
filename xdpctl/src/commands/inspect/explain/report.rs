//! Prints explanations, a line at a time: a capture may have millions of frames.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Stdout, Write};

use serde::ser::{Serialize, SerializeMap, Serializer};
use xdpd_proto::v1::{Explanation, Fate};

use crate::output::{Output, plain};
use crate::words::counted;

/// What the client knows of a frame.
pub struct Label {
    pub number: u64,
    pub packet: String,
}

pub struct Report {
    out: BufWriter<Stdout>,
    output: Output,
    /// Whether a config is being tried against the running policy.
    is_trial: bool,
    /// Whether frames whose fate does not change are listed too.
    lists_unchanged: bool,
    has_header: bool,
    by_action: BTreeMap<String, u64>,
    changed: u64,
}

impl Report {
    pub fn new(output: Output, is_trial: bool, all: bool) -> Self {
        let out = BufWriter::new(io::stdout());
        let (lists_unchanged, by_action) = (all || !is_trial, BTreeMap::new());
        Self { out, output, is_trial, lists_unchanged, has_header: false, by_action, changed: 0 }
    }

    pub fn add(&mut self, answers: impl Iterator<Item = (Label, Explanation)>) -> io::Result<()> {
        for (label, Explanation { fate, running, .. }) in answers {
            let fate = fate.unwrap_or_default();
            *self.by_action.entry(fate.action.clone()).or_default() += 1;
            self.changed += u64::from(running.is_some());
            if self.output.is_json() {
                let line = JsonLine { frame: label.number, fate, running, is_trial: self.is_trial };
                serde_json::to_writer(&mut self.out, &line)?;
                writeln!(self.out)?;
            } else if self.lists_unchanged || running.is_some() {
                self.rows(&label, &fate, running.as_ref())?;
            }
        }
        self.out.flush()
    }

    fn rows(&mut self, label: &Label, fate: &Fate, running: Option<&Fate>) -> io::Result<()> {
        if !std::mem::replace(&mut self.has_header, true) {
            let packet = if label.packet.is_empty() { "" } else { "PACKET" };
            self.row(["FRAME", "POLICY", "ACTION", "REASON", "RULE", "DETAIL", packet])?;
        }
        let number = label.number.to_string();
        let mut row = |policy, shown: &Fate, packet| {
            let rule = shown.rule.as_deref().unwrap_or("-");
            let Fate { action, reason, .. } = shown;
            self.row([&number, policy, action, reason, rule, &detail(shown), packet])
        };
        match running {
            Some(running) => row("running", running, &label.packet).and(row("trial", fate, "")),
            None => row("both", fate, &label.packet),
        }
    }

    fn row(&mut self, cells: [&str; 7]) -> io::Result<()> {
        let [frame, policy, action, reason, rule, detail, packet] = cells;
        let policy = if self.is_trial { format!("{policy:<7}  ") } else { String::new() };
        let line = format!(
            "{frame:>5}  {policy}{action:<14}  {reason:<9}  {rule:<14}  {detail:<23}  {packet}"
        );
        writeln!(self.out, "{}", plain(line.trim_end()))
    }

    pub fn sum_up(&self) -> io::Result<()> {
        if self.output.is_json() {
            return Ok(());
        }
        let mut line = counted(self.by_action.values().sum(), "frame");
        for (place, (action, count)) in self.by_action.iter().enumerate() {
            line += &format!("{} {count} {action}", if place == 0 { ':' } else { ',' });
        }
        if self.is_trial {
            line += &format!("; {} would change", self.changed);
        }
        writeln!(io::stdout(), "{}{}", if self.has_header { "\n" } else { "" }, plain(&line))
    }
}

fn detail(fate: &Fate) -> String {
    let entry = fate.entry.as_ref().map(|entry| format!("{entry} in ")).unwrap_or_default();
    let parts = [
        fate.set.as_ref().map(|set| format!("{entry}@{set}")),
        fate.cpu.map(|cpu| format!("cpu {cpu}")),
        fate.device.as_ref().map(|device| format!("device {device}")),
        fate.mark.map(|mark| format!("mark {mark}")),
        fate.state.as_ref().map(|state| format!("state {state}")),
        (!fate.continued.is_empty()).then(|| format!("after {}", fate.continued.join(" "))),
    ];
    let parts: Vec<String> = parts.into_iter().flatten().collect();
    if parts.is_empty() { "-".into() } else { parts.join(", ") }
}

/// One frame's JSON: flat, in a fixed order, and without the keys that do not apply.
struct JsonLine {
    frame: u64,
    fate: Fate,
    running: Option<Fate>,
    is_trial: bool,
}

impl Serialize for JsonLine {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("frame", &self.frame)?;
        add_fate(&mut map, "", &self.fate)?;
        if self.is_trial {
            map.serialize_entry("changed", &self.running.is_some())?;
        }
        if let Some(running) = &self.running {
            add_fate(&mut map, "running_", running)?;
        }
        map.end()
    }
}

fn add_fate<M: SerializeMap>(map: &mut M, prefix: &str, fate: &Fate) -> Result<(), M::Error> {
    let Fate { action, reason, rule, set, entry, cpu, device, mark, state, known, continued } =
        fate;
    let continued = Some(continued).filter(|rules| !rules.is_empty());
    let (action, reason) = (Some(action), Some(reason));
    macro_rules! add {
        ($($key:ident),+) => {$(
            if let Some(value) = $key {
                map.serialize_entry(&format_args!("{prefix}{}", stringify!($key)), value)?;
            }
        )+};
    }
    add!(action, reason, rule, set, entry, cpu, device, mark, state, known, continued);
    Ok(())
}
