use std::path::Path;
use std::sync::Arc;

use xdpd_policy::error::error;
use xdpd_policy::{Holder, List, Name, Time};

use super::{Store, path_in};
use crate::config::Source;
use crate::state::{Pending, State};

fn prefix(text: &str) -> xdpd_lists::Prefix {
    text.parse::<xdpd_lists::Block>().unwrap().prefixes().next().unwrap()
}

/// Uses every table, and every key of a generation's document.
fn sample() -> State {
    let config = "version = 1\n[interfaces.eth0]\n[sets.bad]\nentries = ['192.0.2.0/24']\n";
    let source = Source::new(Path::new("/etc/xdpd/xdpd.toml"), None);
    let mut layers = source.load_from(config.as_bytes(), &crate::config::Disk).unwrap().layers;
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
    Arc::make_mut(&mut runtime.policy.rules[0]).holder = Holder::operator().clone();
    let block = layers.sets.get_mut(&Name::block()).unwrap().held_by_mut(Holder::operator());
    block.add(prefix("203.0.113.9"), Some(Time::from_millis(4_000_000_000_000)));
    let block = layers.sets.get_mut(&Name::block()).unwrap();
    let loaded = block.held_by_mut(&Holder::operator().for_load());
    *loaded = Arc::new(List::new(vec![prefix("10.0.0.0/8"), prefix("2001:db8::/32")])).into();
    loaded.remove(prefix("10.0.0.0/8"));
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
        (Some(saved), Some(pending)) => {
            assert!(saved.deadline == pending.deadline && saved.before.is_same(&pending.before))
        }
        (saved, pending) => assert!(saved.is_none() && pending.is_none()),
    }
}

#[test]
fn each_save_reads_back_whole() {
    let (dir, mut state) = (tempfile::tempdir().unwrap(), sample());
    let steps: [fn(&mut State); 3] =
        [|_| (), |state| state.layers.expire(Time::from_millis(i64::MAX)), State::roll_back];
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
        Err(error!(Failed, "the kernel says no"))
    });
    assert_eq!(outcome.unwrap_err().message, "the kernel says no");
    assert_holds(crashed.path(), &state);
    drop(store);
    assert_holds(dir.path(), &state);
}

/// The file is a database as version 1 wrote it. It must never be regenerated.
#[test]
fn a_database_of_version_1_opens_whole_and_is_migrated_by_the_first_save() {
    let (dir, state) = (tempfile::tempdir().unwrap(), sample());
    std::fs::write(path_in(dir.path()), include_bytes!("version-1.db")).unwrap();
    let mut store = Store::open(dir.path()).unwrap();
    while store.collect_garbage().unwrap() {}
    store.save_after(&state, || Err(error!(Failed, "the kernel says no"))).unwrap_err();
    assert!(!store.is_at(state.revision));
    drop(store);
    assert_holds(dir.path(), &state);

    let mut store = Store::open(dir.path()).unwrap();
    store.save(&store.saved().unwrap()).unwrap();
    while store.collect_garbage().unwrap() {}
    drop(store);
    assert!(Store::open(dir.path()).unwrap().is_at(state.revision));
    assert_holds(dir.path(), &state);
}

#[test]
fn holders_and_the_files_layer_are_kept_without_its_text() {
    let (dir, mut state) = (tempfile::tempdir().unwrap(), sample());
    let jail: Holder = "jail:sshd".parse().unwrap();
    let block = state.layers.sets.get_mut(&Name::block()).unwrap();
    block.held_by_mut(&jail).add(prefix("203.0.113.9"), None);
    Arc::make_mut(&mut Arc::make_mut(&mut state.layers.runtime).policy.rules[0]).holder = jail;
    Arc::make_mut(&mut state.layers.file).text = "no later release could parse this".into();
    Store::open(dir.path()).unwrap().save(&state).unwrap();
    assert_holds(dir.path(), &state);
}

#[test]
fn the_rows_of_expired_entries_are_swept_and_never_hide_a_listed_prefix() {
    let rows = |store: &Store| {
        let sql = "SELECT count(*) FROM edits WHERE generation = 0";
        store.db.query_row(sql, [], |row| row.get::<_, u32>(0)).unwrap()
    };
    for loads_a_list in [false, true] {
        let (dir, mut state) = (tempfile::tempdir().unwrap(), sample());
        let mut store = Store::open(dir.path()).unwrap();
        store.save(&state).unwrap();
        let count = state.layers.expire_entries(Time::from_millis(i64::MAX), usize::MAX);
        store.note_expiry(&state.layers.sets, count);
        store.save(&state).unwrap();
        assert_eq!((count, rows(&store)), (1, 2));
        if loads_a_list {
            let block = state.layers.sets.get_mut(&Name::block()).unwrap();
            *block.held_by_mut(Holder::operator()) =
                Arc::new(List::new(vec![prefix("203.0.113.9")])).into();
            store.save(&state).unwrap();
        } else {
            while store.collect_garbage().unwrap() {}
        }
        assert_eq!(rows(&store), 1);
        drop(store);
        assert_holds(dir.path(), &state);
    }
}
