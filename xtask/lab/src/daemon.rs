//! Runs a real xdpd, and controls it as an operator would: through its config, xdpctl and the API.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::{env, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tonic::transport::{Channel, Endpoint};
use xdpd_proto::v1::xdpd_client::XdpdClient;
use xdpd_proto::v1::{GetStatsRequest, Stats};

use crate::network::Lab;
use crate::os::shell::{Ran, eventually, within};
use crate::os::sys::{Program, die_with_parent};
use crate::scale::scaled;

/// Finds a built file: in `XDPD_BIN_DIR`, or else in the running program's folder or its parent.
pub fn binary(name: &str) -> PathBuf {
    let own = env::current_exe().unwrap();
    let dirs = env::var_os("XDPD_BIN_DIR").map(PathBuf::from).into_iter();
    let mut paths =
        dirs.chain(own.ancestors().skip(1).take(2).map(Path::to_owned)).map(|dir| dir.join(name));
    paths
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("{name} is not built; use `cargo xtask`"))
}

pub struct Daemon {
    dir: PathBuf,
    /// The command that starts xdpd. A test can put a wrapper such as `setpriv` in front.
    pub launcher: Vec<PathBuf>,
    pub xdpctl: PathBuf,
    child: Option<Child>,
}

impl Daemon {
    /// Writes the config, without starting anything.
    pub fn new(lab: &Lab, config: &str) -> Self {
        Self::in_folder(lab.dir(), config)
    }

    pub(crate) fn in_folder(dir: &Path, config: &str) -> Self {
        let (launcher, xdpctl) = (vec![binary("xdpd")], binary("xdpctl"));
        let daemon = Self { dir: dir.to_owned(), launcher, xdpctl, child: None };
        daemon.configure(config);
        daemon
    }

    pub fn start(lab: &Lab, config: &str) -> Self {
        let mut daemon = Self::new(lab, config);
        daemon.resume();
        daemon
    }

    /// Replaces the config file, and adds the `version` line at the top. Does not reload.
    pub fn configure(&self, config: &str) {
        fs::write(self.path("xdpd.toml"), format!("version = 1\n{config}")).unwrap();
    }

    #[track_caller]
    pub fn reload(&self, config: &str) -> Ran {
        self.configure(config);
        self.ctl("reload")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// An xdpd command that uses this daemon's config, socket and state folder.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.launcher[0]);
        command.args(&self.launcher[1..]).env("XDPD_CONFIG", self.path("xdpd.toml"));
        command
            .env("XDPD_SOCKET", self.path("xdpd.sock"))
            .env("XDPD_STATE_DIR", self.path("state"));
        die_with_parent(&mut command);
        command
    }

    /// Starts the daemon without waiting for it.
    pub fn launch(&mut self) {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        self.child = Some(self.command().stderr(log).spawn().unwrap());
    }

    pub fn resume(&mut self) {
        self.launch();
        eventually("xdpd is ready", || {
            let exited = self.child.as_mut().and_then(|child| child.try_wait().unwrap());
            assert!(exited.is_none(), "xdpd exited:\n{}", self.log());
            UnixStream::connect(self.path("xdpd.sock")).is_ok()
        });
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().expect("xdpd is not running").id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        assert!(self.child.take().unwrap().wait().unwrap().success(), "{}", self.log());
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Simulates a reboot: restarts the daemon without its pins, but with its stored state.
    pub fn reboot(&mut self) {
        self.kill();
        Ran::of(self.command().arg("--cleanup")).ok();
        self.resume();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// An xdpctl command that runs in the daemon's folder. `line` is split at whitespace.
    pub fn ctl_command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.xdpctl);
        command.args(line.split_whitespace()).env("XDPD_SOCKET", self.path("xdpd.sock"));
        command.current_dir(&self.dir);
        command
    }

    #[track_caller]
    pub fn try_ctl(&self, line: &str) -> Ran {
        Ran::of(&mut self.ctl_command(line))
    }

    #[track_caller]
    pub fn ctl(&self, line: &str) -> Ran {
        let ran = self.try_ctl(line);
        assert_eq!(ran.status, 0, "`xdpctl {line}` failed: {ran:?}");
        ran
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ctl(&format!("-o json {line}")).stdout).unwrap()
    }

    /// The entries of a set, each with its expiry.
    #[track_caller]
    pub fn expiries(&self, set: &str) -> Vec<[Value; 2]> {
        let listing = self.json(&format!("set list {set}"));
        let entries = listing["entries"].as_array().unwrap().iter();
        entries.map(|entry| ["prefix", "expires_at"].map(|key| entry[key].clone())).collect()
    }

    pub async fn channel(&self) -> Channel {
        let endpoint = Endpoint::from_shared(format!("unix:{}", self.path("xdpd.sock").display()));
        endpoint.unwrap().connect().await.unwrap()
    }

    pub async fn client(&self) -> XdpdClient<Channel> {
        XdpdClient::new(self.channel().await)
    }

    /// Talks to the API from a test that is not asynchronous.
    pub fn call<T>(&self, talk: impl AsyncFnOnce(XdpdClient<Channel>) -> T) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { talk(self.client().await).await })
    }

    /// Reads every counter, including those of the rules.
    pub fn stats(&self) -> Stats {
        let request = GetStatsRequest { rules: true };
        self.call(async |mut client| client.get_stats(request).await.unwrap().into_inner())
    }

    /// How many entries a set has.
    pub fn entries(&self, set: &str) -> u64 {
        let listing = self.json("set list");
        let found = listing["sets"].as_array().unwrap().iter().find(|row| row["name"] == set);
        found.map_or(0, |row| row["entries"].as_u64().unwrap())
    }

    /// An interface as `status` shows it, or null.
    pub fn interface(&self, name: &str) -> Value {
        let status = self.json("status");
        let mut all = status["interfaces"].as_array().unwrap().iter();
        all.find(|interface| interface["name"] == name).cloned().unwrap_or_default()
    }

    /// The program that is currently attached to an interface, for BPF test runs.
    pub fn program(&self, interface: &str) -> Program {
        let id = self.interface(interface)["program_id"].as_u64().unwrap_or(0);
        Program::by_id(id as u32).unwrap_or_else(|| panic!("{interface} is not attached"))
    }

    pub fn scrape(&self) -> String {
        let mut stream = TcpStream::connect("127.0.0.1:9737").unwrap();
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
        reply.split_once("\r\n\r\n").unwrap().1.to_owned()
    }

    pub fn metrics(&self) -> Metrics {
        let page = self.scrape();
        let samples = page.lines().filter(|line| !line.starts_with('#')).map(|line| {
            let (series, value) = line.rsplit_once(' ').unwrap();
            (series.to_owned(), value.parse::<f64>().unwrap() as u64)
        });
        Metrics(samples.collect())
    }

    /// Checks a metric, and retries for a while because packets may be in flight. [`Metrics::sum`]
    /// describes `query`.
    #[track_caller]
    pub fn expect(&self, query: &str, value: u64) {
        within(std::time::Duration::from_secs(scaled(10, 60)), || {
            self.metrics().sum(query) == value
        });
        assert_eq!(self.metrics().sum(query), value, "{query}");
    }

    /// Waits until the ledger accounts for every redirected packet.
    #[track_caller]
    pub fn expect_balance(&self) {
        within(std::time::Duration::from_secs(scaled(10, 60)), || {
            self.metrics().ledger_difference() == 0
        });
        assert_eq!(self.metrics().ledger_difference(), 0, "{}", self.ctl("stats").stdout);
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!(
                "The end of xdpd's log:\n{}",
                lines[lines.len().saturating_sub(20)..].join("\n")
            );
        }
    }
}

/// One scrape of the metrics. The keys are series names with their labels.
pub struct Metrics(pub BTreeMap<String, u64>);

impl Metrics {
    /// Adds up the series that a query like `packets_total action=drop` selects.
    pub fn sum(&self, query: &str) -> u64 {
        let mut words = query.split_whitespace();
        let name = format!("xdpd_{}", words.next().unwrap_or_default());
        let labels: Vec<String> = words.map(|label| label.replacen('=', "=\"", 1) + "\"").collect();
        let selected = self.0.iter().filter(|(series, _)| {
            let (family, own) =
                series.trim_end_matches('}').split_once('{').unwrap_or((series, ""));
            family == name && labels.iter().all(|label| own.split(',').any(|own| own == label))
        });
        selected.map(|(_, value)| value).sum()
    }

    /// Redirected packets minus those that are accounted for, computed from the public metrics.
    /// Zero if the ledger balances.
    pub fn ledger_difference(&self) -> i64 {
        let fates = [
            "cpumap_enqueued",
            "cpumap_dropped",
            "devmap_sent",
            "devmap_dropped",
            "xsk",
            "unconfirmed",
        ];
        let fates: u64 = fates.iter().map(|fate| self.sum(&format!("{fate}_packets_total"))).sum();
        self.sum("packets_total action=redirect") as i64
            - (fates + self.sum("redirect_errors_total")) as i64
    }
}
