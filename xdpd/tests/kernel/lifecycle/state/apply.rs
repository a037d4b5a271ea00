//! `Apply` makes several changes as one transaction.

use tonic::Code;
use xdpd_lab::{Daemon, Lab};
use xdpd_proto::v1::change::Change as Step;
use xdpd_proto::v1::{AddEntriesRequest, AddRuleRequest, ApplyRequest, Change, Rule};

use crate::support::probe::{drops, revision};

fn add(set: &str, entry: &str) -> Step {
    Step::AddEntries(AddEntriesRequest {
        set: set.into(),
        entries: vec![entry.into()],
        ..Default::default()
    })
}

fn drop_set(set: &str) -> Step {
    let src = vec![format!("@{set}")];
    let rule = Rule { name: set.into(), action: "drop".into(), src, ..Default::default() };
    Step::AddRule(AddRuleRequest { rule: Some(rule), ..Default::default() })
}

fn request(steps: Vec<Step>, expected_revision: Option<u64>) -> ApplyRequest {
    let changes = steps.into_iter().map(|step| Change { change: Some(step) }).collect();
    ApplyRequest { changes, expected_revision, confirm_seconds: 0 }
}

#[tokio::test]
async fn all_changes_are_made_or_none() {
    let lab = Lab::enter();
    let _peer = lab.peer(1);
    let mut daemon = Daemon::start(&lab, "[interfaces.eth1]");
    let (mut client, first) = (daemon.client().await, revision(&daemon));
    // The rule comes before the set that it names.
    let steps = || vec![add("block", "10.0.0.1"), drop_set("bad"), add("bad", "10.0.0.2")];
    for (last, expected, code) in [
        (drop_set("unknown"), None, Code::NotFound),
        (add("bad", "10.0.0.300"), None, Code::InvalidArgument),
        (add("bad", "10.0.0.3"), Some(first + 1), Code::Aborted),
    ] {
        let refusal = client.apply(request([steps(), vec![last]].concat(), expected)).await;
        assert_eq!(refusal.unwrap_err().code(), code);
        assert_eq!(revision(&daemon), first);
        assert!(!drops("eth1", "10.0.0.1") && !drops("eth1", "10.0.0.2"));
    }
    let done = client.apply(request(steps(), Some(first))).await.unwrap().into_inner();
    assert_eq!((done.changed, done.revision), (true, first + 1));
    assert!(drops("eth1", "10.0.0.1") && drops("eth1", "10.0.0.2"));
    daemon.reboot();
    assert!(drops("eth1", "10.0.0.1") && drops("eth1", "10.0.0.2"));
}

#[tokio::test]
async fn of_two_writers_with_one_revision_only_one_wins() {
    let lab = Lab::enter();
    let daemon = Daemon::start(&lab, "");
    let (mut one, mut other) = (daemon.client().await, daemon.client().await);
    let expected = Some(revision(&daemon));
    let steps = |set| request(vec![add(set, "10.0.0.1"), drop_set(set)], expected);
    let (one, other) = tokio::join!(one.apply(steps("one")), other.apply(steps("other")));
    let refusals: Vec<_> =
        [one, other].into_iter().filter_map(|result| Some(result.err()?.code())).collect();
    assert_eq!(refusals, [Code::Aborted]);
}
