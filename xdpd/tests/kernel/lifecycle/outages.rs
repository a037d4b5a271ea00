//! The filter stays on when a listener, a query of the host or the engine itself fails.

use std::fs;
use std::net::{TcpListener, TcpStream};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::ptrace;
use nix::sys::stat::Mode;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, mkfifo};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use xdpd_lab::{Daemon, Ran, eventually, run};

use crate::api::access::certificates::{self, SERVER};
use crate::support::probe::{drops, problems, program_id};
use crate::support::testbed::Testbed;

const FILTER: &str = "interfaces.eth0 = {}\nsets.block.entries = ['192.0.2.1']\n";
const ONLINE: &str = "/sys/devices/system/cpu/online";

#[test]
fn ports_that_are_in_use_are_opened_once_they_are_free() {
    let mut bed = Testbed::stopped(1, "");
    bed.configure(&format!("{FILTER}{}", certificates::set_up(&bed.lab)));
    let other_listeners =
        ["127.0.0.1:9737", SERVER].map(|address| TcpListener::bind(address).unwrap());
    bed.daemon.resume();
    assert!(drops("eth0", "192.0.2.1"));
    let found = problems(&bed);
    assert!(found.contains("metrics on 127.0.0.1:9737") && found.contains(SERVER), "{found}");
    bed.ctl("reload");

    drop(other_listeners);
    eventually("both are open", || problems(&bed).is_empty());
    bed.expect("degraded", 0);
    bed.ctl(&format!("--server {SERVER} --ca ca.pem --cert admin.pem --key admin.key status"));
}

#[test]
fn addresses_that_do_not_exist_yet_are_opened_once_they_do() {
    let mut bed = Testbed::stopped(1, "");
    let api = certificates::set_up(&bed.lab).replace(SERVER, "198.18.9.1:9738");
    bed.configure(&format!("{FILTER}{api}"));
    bed.daemon.launcher.push("--metrics-addr=198.18.9.1:9737".into());
    bed.daemon.resume();
    assert!(drops("eth0", "192.0.2.1"));
    assert_eq!(problems(&bed).matches("198.18.9.1").count(), 2);

    run("ip address add 198.18.9.1/24 dev eth0");
    eventually("both are open", || problems(&bed).is_empty());
    [9737, 9738]
        .into_iter()
        .for_each(|port| drop(TcpStream::connect(("198.18.9.1", port)).unwrap()));
}

#[test]
fn a_socket_that_cannot_be_made_does_not_keep_the_filter_off() {
    let mut bed = Testbed::stopped(1, FILTER);
    let obstacle = bed.lab.write("xdpd.sock", "someone's file");
    bed.daemon.launch();
    eventually("the log has the cause", || bed.log().contains("is not a socket"));
    assert!(drops("eth0", "192.0.2.1"));
    bed.expect("degraded", 1);
    fs::remove_file(obstacle).unwrap();
    bed.expect("degraded", 0);
    bed.ctl("status");
}

/// A FIFO mounted over a sysfs file blocks the daemon's query, just as a hung driver would.
#[needs(little_cpu)]
#[test]
fn a_query_that_hangs_is_reported_and_takes_nothing_for_missing() {
    let mut bed = Testbed::new(1, FILTER);
    let (fifo, online, none) = (bed.path("fifo"), fs::read(ONLINE).unwrap(), None::<&str>);
    mkfifo(&fifo, Mode::S_IRWXU).unwrap();
    let hang = || mount(Some(&fifo), ONLINE, none, MsFlags::MS_BIND, none).unwrap();
    hang();
    let program = program_id("eth0");
    bed.try_ctl("detach eth0").ends(1, &["has not answered"]);
    eventually("the status says so", || problems(&bed).contains("has not answered"));
    bed.try_ctl("rule add all --action drop").ends(1, &["has not answered"]);
    bed.ctl("block 192.0.2.2");
    assert!(program_id("eth0") == program && drops("eth0", "192.0.2.2"));

    umount2(ONLINE, MntFlags::MNT_DETACH).unwrap();
    fs::write(&fifo, online).unwrap();
    eventually("it is over", || problems(&bed).is_empty());
    bed.ctl("rule add one --src 192.0.2.3 --action drop");

    bed.daemon.stop();
    hang();
    Ran::of(&mut bed.command()).ends(1, &["has not answered"]);
    assert!(drops("eth0", "192.0.2.3"));
    Ran::of(bed.command().arg("--cleanup")).ends(0, &["has not answered"]);
    assert_eq!(program_id("eth0"), None);
}

fn health(daemon: &Daemon) -> [ServingStatus; 2] {
    ["", "xdpd.v1.Xdpd"].map(String::from).map(|service| {
        daemon.call(async |_| {
            let mut client = HealthClient::new(daemon.channel().await);
            client.check(HealthCheckRequest { service }).await.unwrap().get_ref().status()
        })
    })
}

#[needs(little_cpu)]
#[test]
fn the_status_and_the_health_service_report_an_engine_that_is_stuck() {
    let bed = Testbed::new(1, FILTER);
    let is_engine = |task: &fs::DirEntry| {
        fs::read(task.path().join("comm")).is_ok_and(|name| name == b"engine\n")
    };
    let task = fs::read_dir(format!("/proc/{}/task", bed.pid())).unwrap().flatten().find(is_engine);
    let engine = Pid::from_raw(task.unwrap().file_name().to_str().unwrap().parse().unwrap());
    // ptrace stops only the engine's thread.
    ptrace::seize(engine, ptrace::Options::empty()).unwrap();
    ptrace::interrupt(engine).unwrap();
    waitpid(engine, Some(WaitPidFlag::__WALL)).unwrap();
    eventually("it is unhealthy", || health(&bed) == [ServingStatus::NotServing; 2]);
    let (status, degraded) = (bed.try_ctl("status"), bed.metrics().sum("degraded"));
    ptrace::detach(engine, None).unwrap();
    assert!(
        status.stdout.contains("is stuck") && status.status == 1 && degraded == 1,
        "{status:?}"
    );

    eventually("it is healthy", || health(&bed) == [ServingStatus::Serving; 2]);
    assert_eq!(problems(&bed), "");
}
