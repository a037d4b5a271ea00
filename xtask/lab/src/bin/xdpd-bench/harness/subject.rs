//! The programs that are timed: xdpd's, xdp-filter's, and the baselines in `xdp-ebpf/baselines`.

use std::any::Any;
use std::process::Command;
use std::rc::Rc;

use aya::maps::lpm_trie::Key;
use aya::maps::{
    Array, CpuMap, DevMap, HashMap, LpmTrie, Map, MapData, PerCpuArray, PerCpuHashMap, PerCpuValues,
};
use aya::programs::{Xdp, XdpMode};
use aya::{Ebpf, EbpfLoader};
use serde_json::Value;
use xdpd_lab::{Daemon, Lab, Peer, Program, Ran, binary, run};

use crate::inputs::layout::FIRST_GROUP;
use crate::inputs::prefixes::{List, lines};

/// Packets by verdict, in the kernel's order.
pub type Tally = [u64; 5];
const ACTIONS: [&str; 5] = ["aborted", "drop", "pass", "tx", "redirect"];

pub struct Subject {
    pub program: Program,
    /// Whether the program takes multi-buffer frames.
    pub frags: bool,
    /// Reads the program's own counters, if it has any.
    pub counters: Option<Box<dyn Fn() -> Tally>>,
    /// Whether the program lets a few of the frames pass that it should drop.
    pub trickles: bool,
    /// The maps, devices and daemon that have to outlive the measurement.
    _keep_alive: Box<dyn Any>,
}

/// A running xdpd, in namespaces of its own, which the calling thread enters.
pub struct Host {
    pub daemon: Daemon,
    pub peers: Vec<Peer>,
    pub lab: Lab,
}

impl Host {
    /// Starts this build with `devices` veths. `files` are the names and contents of the config's
    /// lists.
    pub fn start(devices: u8, config: &str, files: &[(String, String)]) -> Self {
        Self::of_build("xdpd", devices, config, files)
    }

    /// Like [`Self::start`], for any build. `xdpd` is the daemon's path among the built programs.
    pub fn of_build(xdpd: &str, devices: u8, config: &str, files: &[(String, String)]) -> Self {
        let lab = Lab::enter();
        let peers = (0..devices).map(|number| lab.peer(number)).collect();
        for (name, text) in files {
            lab.write(name, text);
        }
        let mut daemon = Daemon::new(&lab, config);
        daemon.launcher = vec![binary(xdpd)];
        daemon.resume();
        Self { daemon, peers, lab }
    }

    /// Starts this build with `count` interfaces, called `many0`, `many1` and so on.
    pub fn with_interfaces(count: usize, config: &str) -> Self {
        let lab = Lab::enter();
        let daemon = Daemon::start(&lab, &(lab.many_veths(count) + config));
        Self { daemon, peers: Vec::new(), lab }
    }
}

pub fn tally(daemon: &Daemon) -> Tally {
    let stats = daemon.json("stats");
    let mut interfaces = stats["interfaces"].as_array().unwrap().iter();
    let packets = &interfaces.find(|interface| interface["name"] == "eth0").unwrap()["packets"];
    ACTIONS.map(|action| packets[action].as_u64().unwrap_or(0))
}

/// Attaches a baseline program, which stays attached for as long as the result is kept.
pub fn attach_baseline(name: &str, device: &str) -> Ebpf {
    let mut object = load_baselines(&[]);
    load_program(&mut object, name);
    let program: &mut Xdp = object.program_mut(name).unwrap().try_into().unwrap();
    program.attach(device, XdpMode::Driver).unwrap();
    object
}

/// Loads the object file of the baselines, with the given maps resized.
pub fn load_baselines(sizes: &[(&str, usize)]) -> Ebpf {
    let mut loader = EbpfLoader::new();
    for &(map, entries) in sizes {
        loader.map_max_entries(map, entries as u32);
    }
    loader.load_file(binary("baselines.bpf.o")).unwrap()
}

pub fn load_program(object: &mut Ebpf, name: &str) -> Program {
    let program: &mut Xdp = object.program_mut(name).unwrap().try_into().unwrap();
    program.load().unwrap_or_else(|cause| panic!("cannot load {name}: {cause}"));
    Program(program.fd().unwrap().try_clone().unwrap())
}

/// Runs xdp-filter. Without libxdp's dispatcher in front, it costs less and can be tail-called.
pub fn xdp_filter(line: &str) {
    let mut command = Command::new("xdp-filter");
    Ran::of(command.args(line.split_whitespace()).env("LIBXDP_SKIP_DISPATCHER", "1")).ok();
}

/// Returns a config that drops the list's sources, and its files. The list is spread over `sets`
/// sets, with a rule for each.
pub fn set_policy(list: &List, sets: usize) -> (String, Vec<(String, String)>) {
    let set = |n| {
        let keys = format!("[sets.s{n}]\nfiles = ['s{n}.txt']\n")
            + &format!("[[rules]]\nname = 's{n}'\nsrc = '@s{n}'\naction = 'drop'\n");
        (keys, (format!("s{n}.txt"), lines(list.prefixes.iter().skip(n).step_by(sets))))
    };
    (0..sets).map(set).unzip()
}

impl Subject {
    /// The program that a real daemon attaches to eth0. `config` continues that interface's
    /// section.
    pub fn xdpd(config: &str) -> Self {
        let devices = if config.contains("[forwards.") { 3 } else { 1 };
        Self::of_host(Host::start(devices, &format!("[interfaces.eth0]\n{config}"), &[]))
    }

    pub fn xdpd_with_sets(list: &List, sets: usize) -> Self {
        let (config, files) = set_policy(list, sets);
        Self::of_host(Host::start(1, &format!("[interfaces.eth0]\n{config}"), &files))
    }

    pub fn of_host(host: Host) -> Self {
        let host = Rc::new(host);
        let (program, keep_alive) = (host.daemon.program("eth0"), Box::new(host.clone()));
        Self {
            program,
            frags: true,
            trickles: false,
            counters: Some(Box::new(move || tally(&host.daemon))),
            _keep_alive: keep_alive,
        }
    }

    /// A program with the guard's rules, whose daemon is paused so that they stay as they are.
    pub fn guarded(program: Program, keep_alive: impl Any) -> Self {
        Self {
            program,
            frags: true,
            trickles: true,
            counters: None,
            _keep_alive: Box::new(keep_alive),
        }
    }

    /// xdp-filter on eth0, loaded with these options and then given one command.
    pub fn xdp_filter(options: &str, command: &str) -> Self {
        let lab = Lab::enter();
        let peer = lab.peer(0);
        xdp_filter(&format!("load eth0 {options}"));
        xdp_filter(command);
        let link: Value = serde_json::from_str(&run("ip -j link show eth0")).unwrap();
        let program = Program::by_id(link[0]["xdp"]["prog"]["id"].as_u64().unwrap() as u32);
        let stats = MapData::from_pin("/sys/fs/bpf/xdp-filter/xdp_stats_map").unwrap();
        let stats = PerCpuArray::<_, [u64; 2]>::try_from(Map::PerCpuArray(stats)).unwrap();
        let packets = move |verdict| stats.get(&verdict, 0).unwrap().iter().map(|cpu| cpu[0]).sum();
        Self {
            program: program.unwrap(),
            frags: false,
            trickles: false,
            counters: Some(Box::new(move || [0, 1, 2, 3, 4].map(&packets))),
            _keep_alive: Box::new((peer, lab)),
        }
    }

    /// xdp-filter with a list of hosts. Its command adds the first host, and the others are written
    /// straight into its map as copies of that entry, which is quicker.
    pub fn xdp_filter_with_hosts(list: &List) -> Self {
        let mut hosts = list.prefixes.iter().map(|host| (host.first as u32).to_be_bytes());
        let first = hosts.next().unwrap();
        let command = format!("ip --mode src {}", std::net::Ipv4Addr::from(first));
        let subject = Self::xdp_filter("--features ipv4", &command);
        let map = MapData::from_pin("/sys/fs/bpf/xdp-filter/filter_ipv4").unwrap();
        let mut map = PerCpuHashMap::<_, [u8; 4], u64>::try_from(Map::PerCpuHashMap(map)).unwrap();
        let entry = map.get(&first, 0).unwrap().to_vec();
        for host in hosts {
            map.insert(host, PerCpuValues::try_from(entry.clone()).unwrap(), 0).unwrap();
        }
        subject
    }

    fn baseline(mut object: Ebpf, name: &str, keep_alive: impl Any) -> Self {
        let program = load_program(&mut object, name);
        Self {
            program,
            frags: false,
            trickles: false,
            counters: None,
            _keep_alive: Box::new((object, keep_alive)),
        }
    }

    pub fn lpm(list: &List) -> Self {
        fn fill<const BYTES: usize>(name: &str, list: &List) -> Ebpf {
            let mut object = load_baselines(&[(name, list.prefixes.len())]);
            let mut trie = LpmTrie::try_from(object.map_mut(name).unwrap()).unwrap();
            for prefix in &list.prefixes {
                let bytes: [u8; BYTES] =
                    prefix.first.to_be_bytes()[16 - BYTES..].try_into().unwrap();
                trie.insert(&Key::new(prefix.length.into(), bytes), 1u8, 0).unwrap();
            }
            object
        }
        match list.is_ipv4() {
            true => Self::baseline(fill::<4>("LPM4", list), "lpm4", ()),
            false => Self::baseline(fill::<16>("LPM6", list), "lpm6", ()),
        }
    }

    pub fn hash(hosts: &List) -> Self {
        let mut object = load_baselines(&[("HASH4", hosts.prefixes.len())]);
        let mut map = HashMap::try_from(object.map_mut("HASH4").unwrap()).unwrap();
        hosts.prefixes.iter().for_each(|host| map.insert(host.first as u32, 1u8, 0).unwrap());
        Self::baseline(object, "hash4", ())
    }

    /// A DIR-24-8 table in an array map: an entry for each /24, and a group of 256 for longer
    /// prefixes.
    pub fn flat(list: &List) -> Self {
        let mut table = vec![0u32; 1 << 24];
        for prefix in &list.prefixes {
            let (first, last) = (prefix.first as usize, prefix.last() as usize);
            if prefix.length <= 24 {
                table[first >> 8..=last >> 8].fill(1);
                continue;
            }
            if table[first >> 8] == 0 {
                table[first >> 8] = FIRST_GROUP + (table.len() / 256 - 65_536) as u32;
                table.extend([0; 256]);
            }
            if let Some(group) = table[first >> 8].checked_sub(FIRST_GROUP) {
                table[(65_536 + group as usize) * 256..][first % 256..=last % 256].fill(1);
            }
        }
        let mut object = load_baselines(&[("FLAT4", table.len() / 256)]);
        let mut map = Array::<_, [u32; 256]>::try_from(object.map_mut("FLAT4").unwrap()).unwrap();
        for (index, row) in table.as_chunks().0.iter().enumerate() {
            map.set(index as u32, row, 0).unwrap();
        }
        Self::baseline(object, "flat4", ())
    }

    /// A baseline that needs nothing in its maps.
    pub fn minimal(name: &str) -> Self {
        Self::baseline(load_baselines(&[]), name, ())
    }

    /// Steers flows to CPUs 0 and 1.
    pub fn minimal_cpu() -> Self {
        let mut object = load_baselines(&[]);
        let mut cpus = CpuMap::try_from(object.map_mut("CPUS").unwrap()).unwrap();
        (0..2).for_each(|cpu| cpus.set(cpu, 2048, None, 0).unwrap());
        Self::baseline(object, "flow_to_cpu", ())
    }

    /// Steers flows to two devices.
    pub fn minimal_forward() -> Self {
        let (lab, mut object) = (Lab::enter(), load_baselines(&[]));
        let peers = [0, 1].map(|number| lab.peer(number));
        let mut devices = DevMap::try_from(object.map_mut("DEVICES").unwrap()).unwrap();
        for peer in &peers {
            let index = nix::net::if_::if_nametoindex(peer.device.as_str()).unwrap();
            devices.set(peer.number.into(), index, None, 0).unwrap();
        }
        // No daemon keeps this namespace alive, so hold it open for when the thread enters the
        // next.
        let namespace = std::fs::File::open("/proc/thread-self/ns/net").unwrap();
        Self::baseline(object, "flow_to_device", (peers, lab, namespace))
    }
}
