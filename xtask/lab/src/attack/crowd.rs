//! Thousands of clients on the peer, each with its own address and real sockets. Half use IPv6.
//!
//! A regular visits the service again and again, so the guard can come to know it. A newcomer
//! visits once. A visit is one request, with up to three tries.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, UdpSocket};
use tokio::time::{MissedTickBehavior, interval, interval_at, sleep, timeout};

use super::addresses::Family;
use super::clients::Errand;
use super::floods::HOP_LIMITS;
use super::services::REQUEST_BYTES;
use super::task::Task;
use crate::network::Peer;
use crate::os::shell::eventually;

const TRIES: u32 = 3;
const VISIT_INTERVAL: Duration = Duration::from_millis(800);
/// How long a UDP client waits for an answer before it tries again, in milliseconds.
const RETRY_MILLIS: Range<u64> = 250..400;
/// TCP's own first retransmission of a SYN comes after a second, and its second by three.
const SYN_TIMEOUT: Duration = Duration::from_secs(1);
const TCP_PATIENCE: Duration = Duration::from_millis(3500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    /// A regular keeps its socket, and so its port.
    Udp,
    /// Each visit is a new connection.
    Tcp,
}

#[derive(Clone, Copy, Debug)]
pub struct CrowdPlan {
    pub transport: Transport,
    pub port: u16,
    /// Each regular makes a visit every 0.8 s.
    pub regulars: u32,
    pub newcomers_per_second: u32,
    /// The length of a UDP request.
    pub request_bytes: usize,
}

impl CrowdPlan {
    /// 2,700 requests a second.
    pub fn udp(port: u16) -> Self {
        let (transport, request_bytes) = (Transport::Udp, REQUEST_BYTES);
        Self { transport, port, regulars: 2000, newcomers_per_second: 200, request_bytes }
    }

    /// 1,450 connections a second.
    pub fn tcp(port: u16) -> Self {
        Self { transport: Transport::Tcp, regulars: 1000, ..Self::udp(port) }
    }

    pub fn only_newcomers(self, newcomers_per_second: u32) -> Self {
        Self { regulars: 0, newcomers_per_second, ..self }
    }

    /// Starts the clients. They run until the crowd is dropped.
    pub fn start(self, peer: &Peer) -> Crowd {
        self.start_at(peer, [peer.address(1).into(), peer.address6(1).into()])
    }

    /// The same for a service at another IPv4 and IPv6 address.
    pub fn start_at(self, peer: &Peer, servers: [IpAddr; 2]) -> Crowd {
        let (_, max_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, max_files, max_files).unwrap();
        let shared = Arc::new(Shared { plan: self, servers, visits: Mutex::default() });
        let _task = peer.namespace.inside(|| Task::spawn(shared.clone().run()));
        Crowd { shared, started: Instant::now(), _task }
    }
}

pub struct Crowd {
    shared: Arc<Shared>,
    started: Instant,
    _task: Task,
}

impl Crowd {
    /// Waits until each regular has done what makes a source known: one TCP handshake, or more than
    /// two seconds of UDP requests.
    pub fn wait_until_known(&self) {
        let visits = if self.shared.plan.transport == Transport::Udp { 4 } else { 1 };
        let time = visits * VISIT_INTERVAL + Duration::from_millis(200);
        thread::sleep(time.saturating_sub(self.started.elapsed()));
    }

    /// Counts the visits that began in `period`. Waits for those that are still under way.
    pub fn turnout(&self, period: Range<Instant>) -> Turnout {
        thread::sleep(period.end.saturating_duration_since(Instant::now()));
        let is_in_period = |visit: &&Visit| period.contains(&visit.began);
        eventually("the crowd's visits have ended", || {
            let visits = self.shared.visits.lock().unwrap();
            visits.iter().filter(is_in_period).all(|visit| visit.ended.is_some())
        });
        let mut turnout = Turnout::default();
        for visit in self.shared.visits.lock().unwrap().iter().filter(is_in_period) {
            let visits =
                if visit.is_regular { &mut turnout.regulars } else { &mut turnout.newcomers };
            visits.count += 1;
            visits.served += usize::from(visit.tries.is_some());
            visits.served_at_once += usize::from(visit.tries == Some(1));
        }
        turnout
    }

    /// Returns how long after `time` a client first got an answer.
    pub fn first_answer_after(&self, time: Instant) -> Option<Duration> {
        let visits = self.shared.visits.lock().unwrap();
        let served = visits.iter().filter(|visit| visit.tries.is_some());
        served.filter_map(|visit| visit.ended?.checked_duration_since(time)).min()
    }
}

/// How the visits of one period went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Turnout {
    pub regulars: Visits,
    pub newcomers: Visits,
}

/// Without any visit, both percentages are NaN, which meets no target.
#[derive(Clone, Copy, Debug, Default)]
pub struct Visits {
    pub count: usize,
    served: usize,
    served_at_once: usize,
}

impl Visits {
    /// The percentage that was served at the first try.
    pub fn first_try(&self) -> f64 {
        100.0 * self.served_at_once as f64 / self.count as f64
    }

    /// The percentage that was served within three tries.
    pub fn three_tries(&self) -> f64 {
        100.0 * self.served as f64 / self.count as f64
    }
}

impl fmt::Display for Turnout {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let kinds = [("regulars", self.regulars), ("newcomers", self.newcomers)];
        let lines = kinds.iter().filter(|(_, visits)| visits.count > 0).map(|(kind, visits)| {
            let (first, three, count) = (visits.first_try(), visits.three_tries(), visits.count);
            format!("  {kind}: {first:.2}% of {count} at the first try, {three:.2}% within three")
        });
        out.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}

struct Visit {
    is_regular: bool,
    began: Instant,
    ended: Option<Instant>,
    /// How many tries it took. `None` if it was not served.
    tries: Option<u32>,
}

struct Shared {
    plan: CrowdPlan,
    /// The service's IPv4 and IPv6 address.
    servers: [IpAddr; 2],
    visits: Mutex<Vec<Visit>>,
}

impl Shared {
    async fn run(self: Arc<Self>) {
        let CrowdPlan { regulars, newcomers_per_second, .. } = self.plan;
        let start = tokio::time::Instant::now();
        for number in 0..regulars {
            let shared = self.clone();
            tokio::spawn(async move {
                let first_visit = start + VISIT_INTERVAL * number / regulars;
                let mut ticks = interval_at(first_visit, VISIT_INTERVAL);
                ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
                let client = shared.client(number);
                for serial in 0.. {
                    ticks.tick().await;
                    shared.visit(&client, serial, true).await;
                }
            });
        }
        let Some(gap) = Duration::from_secs(1).checked_div(newcomers_per_second) else { return };
        let mut ticks = interval(gap);
        for number in 0.. {
            ticks.tick().await;
            let shared = self.clone();
            tokio::spawn(async move { shared.visit(&shared.client(number), 0, false).await });
        }
    }

    fn client(&self, number: u32) -> Client {
        let family = [Family::V4, Family::V6][number as usize % 2];
        let address = SocketAddr::new(family.new_real_address(), 0);
        let server = SocketAddr::new(self.servers[family as usize], self.plan.port);
        let udp = (self.plan.transport == Transport::Udp).then(|| {
            let socket = std::net::UdpSocket::bind(address).unwrap();
            let hops = fastrand::u8(HOP_LIMITS).into();
            match family {
                Family::V4 => setsockopt(&socket, sockopt::Ipv4Ttl, &hops).unwrap(),
                Family::V6 => setsockopt(&socket, sockopt::Ipv6Ttl, &hops).unwrap(),
            }
            socket.set_nonblocking(true).unwrap();
            UdpSocket::from_std(socket).unwrap()
        });
        Client { address, server, udp }
    }

    async fn visit(&self, client: &Client, serial: u64, is_regular: bool) {
        let index = {
            let mut visits = self.visits.lock().unwrap();
            visits.push(Visit { is_regular, began: Instant::now(), ended: None, tries: None });
            visits.len() - 1
        };
        let mut request = Errand::request(serial).to_vec();
        let tries = match &client.udp {
            Some(socket) => {
                request.resize_with(self.plan.request_bytes, || fastrand::u8(..));
                client.ask_over_udp(socket, &request).await
            }
            None => timeout(TCP_PATIENCE, client.ask_over_tcp(&request)).await.ok().flatten(),
        };
        let visit = &mut self.visits.lock().unwrap()[index];
        (visit.ended, visit.tries) = (Some(Instant::now()), tries);
    }
}

struct Client {
    address: SocketAddr,
    server: SocketAddr,
    udp: Option<UdpSocket>,
}

impl Client {
    /// Returns the number of tries that it took to get an answer.
    async fn ask_over_udp(&self, socket: &UdpSocket, request: &[u8]) -> Option<u32> {
        let mut answer = vec![0; request.len()];
        for tries in 1..=TRIES {
            let exchange = async {
                socket.send_to(request, self.server).await?;
                // Skip late answers to earlier visits.
                while socket.recv(&mut answer).await? != request.len() || answer != request {}
                io::Result::Ok(())
            };
            if let Ok(Ok(())) = timeout(retry_delay(), exchange).await {
                return Some(tries);
            }
        }
        None
    }

    /// Returns the number of tries that it took to get an answer. Both a new connection and a
    /// retransmission after a second count as a try.
    async fn ask_over_tcp(&self, request: &[u8]) -> Option<u32> {
        for tries in 1..=TRIES {
            let began = Instant::now();
            if self.connect_and_ask(request).await.is_ok_and(|answer| answer == request) {
                return Some(tries + u32::from(began.elapsed() >= SYN_TIMEOUT));
            }
            sleep(retry_delay()).await;
        }
        None
    }

    async fn connect_and_ask(&self, request: &[u8]) -> io::Result<Vec<u8>> {
        let socket =
            if self.address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.bind(self.address)?;
        let (mut stream, mut answer) = (socket.connect(self.server).await?, Vec::new());
        stream.write_all(request).await?;
        stream.read_to_end(&mut answer).await?;
        Ok(answer)
    }
}

fn retry_delay() -> Duration {
    Duration::from_millis(fastrand::u64(RETRY_MILLIS))
}
