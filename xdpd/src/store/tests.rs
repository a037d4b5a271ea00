use std::path::Path;
use std::sync::Arc;

use super::{Store, path_in};
use crate::config::Source;
use crate::policy::tests::prefix;
use crate::policy::{List, Name, Time};
use crate::state::{Pending, State};

/// Uses every table, and every key of a generation's document.
fn sample() -> State {
    let config = "version = 1\n[interfaces.eth0]\n[sets.bad]\nentries = ['192.0.2.0/24']\n";
    let source = Source::new(Path::new("/etc/xdpd/xdpd.toml"), None);
    let mut layers = source.load_from(config.as_bytes(), &crate::config::open_file).unwrap().layers;
    let before = layers.clone();
    let runtime = Arc::make_mut(&mut layers.runtime);
    runtime.detached.insert("eth0".parse().unwrap());
    runtime.policy = toml::from_str(
        "interfaces.eth1 = { default = 'forward:up', batching = '50us' }
        pools.w = { cpus = '1,3', balance = 'adaptive' }
        forwards.up = { devices = ['eth2', 'eth3'], dst_mac = '02:00:00:00:00:01' }
        rules = [{ name = 'a', src = '@bad', dport = [1, '5-9'], limit = { rate = '9/s' }, action = 'cpu:w' }]",
    )
    .unwrap();
    let block = layers.sets.get_mut(&Name::block()).unwrap();
    block.in_runtime = true;
    block.runtime = Arc::new(List::new(vec![prefix("10.0.0.0/8"), prefix("2001:db8::/32")])).into();
    block.runtime.remove(prefix("10.0.0.0/8"));
    block.runtime.add(prefix("203.0.113.9"), Some(Time::from_millis(4_000_000_000_000)));
    let pending = Some(Pending::resume(Time::from_millis(4_100_000_000_000), None, before));
    State { revision: 7, layers, pending, rejected: None }
}

#[track_caller]
fn assert_holds(dir: &Path, state: &State) {
    let store = Store::open(dir).unwrap();
    let saved = store.saved().unwrap();
    assert_eq!((saved.revision, saved.rejected), (state.revision, state.rejected));
    assert!(saved.layers.is_same(&state.layers));
    match (&saved.pending, &state.pending) {
        (Some(saved), Some(it)) => {
            assert!(saved.deadline == it.deadline && saved.before.is_same(&it.before))
        }
        (saved, it) => assert!(saved.is_none() && it.is_none()),
    }
}

#[test]
fn each_save_reads_back_whole() {
    let (dir, mut state) = (tempfile::tempdir().unwrap(), sample());
    let steps: [fn(&mut State); 3] =
        [|_| (), |it| it.layers.expire(Time::from_millis(i64::MAX)), State::roll_back];
    for step in steps {
        step(&mut state);
        let mut store = Store::open(dir.path()).unwrap();
        store.save(&state).unwrap();
        while store.collect_garbage().unwrap() {}
        drop(store);
        assert_holds(dir.path(), &state);
    }
}

#[test]
fn a_save_whose_work_fails_leaves_no_trace() {
    let (dir, state) = (tempfile::tempdir().unwrap(), sample());
    let mut store = Store::open(dir.path()).unwrap();
    store.save(&state).unwrap();
    let mut refused = State { revision: 8, ..state.clone() };
    refused.roll_back();
    // A copy of the files is what a crash at that moment would leave.
    let crashed = tempfile::tempdir().unwrap();
    let outcome = store.save_after(&refused, || {
        for file in std::fs::read_dir(dir.path()).unwrap().map(Result::unwrap) {
            std::fs::copy(file.path(), crashed.path().join(file.file_name())).unwrap();
        }
        Err(crate::error::error!(Failed, "the kernel says no"))
    });
    assert_eq!(outcome.unwrap_err().message, "the kernel says no");
    assert_holds(crashed.path(), &state);
    drop(store);
    assert_holds(dir.path(), &state);
}

/// The file is a database as version 1 wrote it. It must never be regenerated.
#[test]
fn a_database_of_version_1_opens_whole() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(path_in(dir.path()), include_bytes!("version-1.db")).unwrap();
    assert_holds(dir.path(), &sample());
}
