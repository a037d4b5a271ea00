//! `xdpctl backup` and `xdpd --restore` bring back everything, on the same host or a new one.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use xdpd_lab::{Daemon, Ran};

use crate::support::testbed::Testbed;

const CONFIG: &str = "
    include = ['conf.d/*.toml']
    interfaces.eth0 = {}
    guard.webhook = 'http://127.0.0.1/hook?token=s3cr3tT0kenOfTheHook'";
const QUERIES: [&str; 5] =
    ["set list block", "set list bad", "rule list", "why 203.0.113.3", "why 203.0.113.4"];

fn filled() -> Testbed {
    let mut bed = Testbed::stopped(1, CONFIG);
    fs::create_dir(bed.path("conf.d")).unwrap();
    bed.lab.write("conf.d/bad.toml", "sets.bad.entries = ['198.51.100.0/24']\n");
    bed.lab.write("list", "203.0.113.4\n");
    bed.daemon.resume();
    for line in [
        "block 203.0.113.1 --by fail2ban:sshd --reason guessing --ttl 1w",
        "block 203.0.113.2 203.0.113.3",
        "unblock 203.0.113.3",
        "set load block list --by cron",
        "rule add bad --src @bad --action drop",
    ] {
        bed.ctl(line);
    }
    bed
}

fn restore(daemon: &Daemon, file: &str) -> Ran {
    Ran::of(daemon.command().arg("--restore").arg(daemon.path(file)))
}

#[test]
fn a_new_host_gets_holders_reasons_history_and_the_config_with_its_tokens() {
    let mut bed = filled();
    let answers = |daemon: &Daemon| QUERIES.map(|line| daemon.json(line));
    let (before, config) = (answers(&bed), fs::read(bed.path("xdpd.toml")).unwrap());
    bed.lab.write("backup", "an earlier one, which anyone could read");
    bed.ctl("backup backup");
    assert_eq!(fs::metadata(bed.path("backup")).unwrap().mode() & 0o777, 0o600);

    bed.daemon.stop();
    Ran::of(bed.command().args(["--cleanup", "--purge"])).ok();
    fs::remove_dir_all(bed.path("conf.d")).unwrap();
    bed.configure("# As the package installs it.");
    bed.daemon.resume();
    restore(&bed, "backup").ends(1, &["xdpd is running"]);
    bed.daemon.kill();
    assert!(restore(&bed, "backup").ok().stdout.contains(".xdpd.toml.before-restore"));

    assert_eq!(fs::read(bed.path("xdpd.toml")).unwrap(), config);
    for _ in 0..2 {
        bed.daemon.reboot();
        assert_eq!(answers(&bed), before);
        assert_eq!(crate::support::probe::problems(&bed), "");
    }
    bed.drops_only(&["203.0.113.1", "203.0.113.4", "198.51.100.1"], &["203.0.113.3"]);
}

#[test]
fn a_file_that_is_no_whole_backup_changes_nothing_and_a_damaged_state_is_no_obstacle() {
    let mut bed = filled();
    bed.try_ctl("backup /dev/null").ends(1, &["no regular file"]);
    bed.ctl("backup backup");
    bed.lab.write("export", bed.ctl("export").stdout);
    bed.ctl("block 203.0.113.9");
    bed.daemon.stop();
    let whole = fs::read(bed.path("backup")).unwrap();
    bed.lab.write("cut-off", &whole[..whole.len() / 2]);
    bed.lab.write("empty", "");
    for file in ["cut-off", "export", "empty"] {
        restore(&bed, file).ends(1, &[file, "is no backup"]);
    }
    restore(&bed, "absent").ends(1, &["absent", "No such file"]);
    bed.daemon.resume();
    bed.drops_only(&["203.0.113.9"], &[]);

    bed.daemon.stop();
    bed.lab.write("state/state.db", "damaged");
    restore(&bed, "backup").ok();
    assert_eq!(fs::read(bed.path("state/before-restore/state.db")).unwrap(), b"damaged");
    bed.daemon.resume();
    bed.drops_only(&["203.0.113.1"], &["203.0.113.9"]);
}

#[test]
fn later_drop_ins_are_set_aside_and_a_second_restore_deletes_nothing() {
    let mut bed = filled();
    bed.ctl("backup backup");
    bed.daemon.stop();
    bed.lab.write("state/state.db", "the only copy");
    bed.lab.write("conf.d/later.toml", "sets.block.entries = ['192.0.2.9']\n");
    fs::remove_file(bed.path("xdpd.toml")).unwrap();
    symlink(bed.lab.write("real.toml", "version = 1"), bed.path("xdpd.toml")).unwrap();
    assert!(restore(&bed, "backup").ok().stdout.contains("the backup has no"));
    assert!(restore(&bed, "backup").ok().stdout.contains("before-restore.2"));

    assert_eq!(fs::read(bed.path("state/before-restore/state.db")).unwrap(), b"the only copy");
    assert!(bed.path("conf.d/.later.toml.before-restore").exists());
    assert!(bed.path("xdpd.toml").is_symlink());
    bed.daemon.resume();
    bed.drops_only(&["203.0.113.1", "198.51.100.1"], &["192.0.2.9"]);
}
