//! `xdpctl top`, in a real terminal and into a pipe.

use std::process::Command;

use xdpd_lab::{Ran, Wire, binary, eventually, run, within};

use crate::support::testbed::{TIMEOUT, Testbed};
use xdpd_lab::Background;

const POLICY: &str = "
    rules = [
        { name = 'noise', dport = 1, action = 'drop' },
        { name = 'steer', dport = 2, action = 'cpu:first' },
        { name = 'onward', dport = 3, action = 'forward:out' },
    ]
    interfaces.eth0 = {}
    pools.first.cpus = '0'
    forwards.out.devices = ['eth1']";

struct Traffic(Wire, Vec<Vec<u8>>);

impl Traffic {
    fn new(bed: &Testbed) -> Self {
        let frame = |port| bed.peers[0].udp(port).from("203.0.113.9").to("192.0.2.1", port).bytes();
        Self(bed.wire(), [1, 1, 1, 2, 3].map(frame).into())
    }

    /// Sends traffic until `text()` contains all the words, and returns that text.
    #[track_caller]
    fn until(&self, words: &[&str], text: impl Fn() -> String) -> String {
        let mut seen = String::new();
        let has_all = within(TIMEOUT, || {
            self.0.send(self.1.iter().cycle().take(500));
            seen = text();
            words.iter().all(|word| seen.contains(word))
        });
        assert!(has_all, "not all of {words:?} are in:\n{seen}");
        seen
    }
}

/// A tmux server of the test's own, with a shell in one 80x24 window.
struct Terminal {
    socket: String,
    _server: Background,
}

impl Terminal {
    fn open(bed: &Testbed) -> Self {
        let socket = bed.path("tmux").display().to_string();
        let mut server = Command::new("tmux");
        server.args(["-u", "-f", "/dev/null", "-S", &socket, "-D"]).env_remove("NO_COLOR");
        let _server = Background::start(server.env("XDPD_SOCKET", bed.path("xdpd.sock")));
        eventually("tmux listens", || bed.path("tmux").exists());
        let terminal = Self { socket, _server };
        terminal.tmux("new-session -d -x 80 -y 24 sh");
        terminal
    }

    fn tmux(&self, line: &str) -> String {
        run(&format!("tmux -u -S {} {line}", self.socket))
    }

    fn xdpctl(&self, environment: &str, flags: &str) {
        let line = format!("{environment} {} {flags}; echo status=$?", binary("xdpctl").display());
        Ran::of(Command::new("tmux").args(["-S", &self.socket, "send-keys", &line, "Enter"])).ok();
    }

    fn screen(&self) -> String {
        self.tmux("capture-pane -p")
    }

    fn has_color(&self) -> bool {
        self.tmux("capture-pane -pe").contains("\x1b[38;5;")
    }
}

#[needs(host_tools)]
#[test]
fn it_shows_an_incident_resizes_and_rides_out_a_restart() {
    let mut bed = Testbed::new(2, POLICY);
    let (terminal, traffic) = (Terminal::open(&bed), Traffic::new(&bed));
    let shows = |words: &[&str]| traffic.until(words, || terminal.screen());
    terminal.xdpctl("", "top --interval 200ms");
    shows(&["No loss", "redirect", "▇", "noise", "203.0.113.9", "->0", "SCHED/S", "eth0->eth1"]);
    assert!(terminal.has_color());

    run("ip link set eth1 down");
    shows(&["LOSS AFTER REDIRECT", "ENETDOWN", "the egress device is down", "noise"]);
    for (width, height) in [(132, 43), (50, 30), (80, 24)] {
        terminal.tmux(&format!("resize-window -x {width} -y {height}"));
        let heading = |screen: String| screen.lines().next().map_or(0, |line| line.len());
        eventually("it is redrawn", || width < 80 || heading(terminal.screen()) == width);
        shows(&["LOSS AFTER REDIRECT", "8 ERRORS"]);
    }

    bed.daemon.kill();
    shows(&["xdpd is unreachable"]);
    bed.daemon.resume();
    shows(&["LOSS AFTER REDIRECT", "203.0.113.9"]);

    terminal.tmux("send-keys q");
    assert!(!shows(&["status=0"]).contains("HISTORY"));
}

#[needs(host_tools)]
#[test]
fn no_color_is_honoured_and_a_capture_is_kept_off_the_terminal() {
    let bed = Testbed::new(2, POLICY);
    let (terminal, traffic) = (Terminal::open(&bed), Traffic::new(&bed));
    terminal.xdpctl("NO_COLOR=1", "top --interval 200ms");
    traffic.until(&["noise"], || terminal.screen());
    assert!(!terminal.has_color());
    terminal.tmux("send-keys C-c");
    traffic.until(&["status=0"], || terminal.screen());
    terminal.xdpctl("", "capture -i eth0 -w -");
    traffic.until(&["not for a terminal", "status=2"], || terminal.screen());
}

#[needs(host_tools)]
#[test]
fn a_pipe_gets_plain_lines_across_a_restart() {
    let mut bed = Testbed::new(2, POLICY);
    let (top, traffic) =
        (Background::start(&mut bed.ctl_command("top --interval 100ms")), Traffic::new(&bed));
    traffic.until(&[" interface=eth0 action=drop pps=", " source=203.0.113.9 "], || top.output());
    bed.daemon.stop();
    top.says("xdpd is unreachable");
    bed.daemon.resume();
    bed.ctl("rule add later --dport 1 --action drop");
    let text = traffic.until(&[" rule=later pps="], || top.output());
    assert!(text.is_ascii() && !text.contains('\x1b'), "{text}");

    assert_eq!(bed.ctl("top --interval 50ms --count 3").stdout.matches(" total ").count(), 3);
    let mut unread = Background::piped(&mut bed.ctl_command("top --interval 50ms"));
    drop(unread.child.stdout.take());
    unread.finish().ok();
    bed.daemon.stop();
    bed.try_ctl("top").ends(3, &["cannot reach"]);
}
