use std::sync::Arc;

use tempfile::TempDir;
use xdpd_lists::Block;
use xdpd_policy::{Entries, Hold, Layers, List, Name};

use super::*;

struct Story {
    log: Log,
    sets: Sets,
    now: Time,
    dir: TempDir,
}

fn second(number: i64) -> Time {
    Time::from_millis(number * 1000)
}

fn prefix(text: &str) -> Prefix {
    text.parse::<Block>().unwrap().prefixes().next().unwrap()
}

fn list(prefixes: impl IntoIterator<Item = Prefix>) -> Entries {
    Arc::new(List::new(prefixes.into_iter().collect())).into()
}

impl Story {
    fn new(bounds: Bounds) -> Self {
        let (dir, now) = (TempDir::new().unwrap(), second(1));
        Self { log: Log::new(dir.path(), bounds, now), sets: Layers::default().sets, now, dir }
    }

    fn at(&mut self, time: i64, holder: &str, change: impl FnOnce(&mut Entries)) {
        let before = self.sets.clone();
        change(self.sets.get_mut(&Name::block()).unwrap().held_by_mut(&holder.parse().unwrap()));
        self.now = second(time);
        self.log.append(&events::between(&before, &self.sets, self.now), self.now);
    }

    fn answer(&self, at: Option<i64>) -> WhyResponse {
        answer::why(&self.log, &self.sets, prefix("192.0.2.7"), at.map(second), self.now)
    }

    /// Returns the holdings at a time, each as `holder prefix from..to` in seconds.
    fn held(&self, at: i64) -> Vec<String> {
        let seconds = |time: &Option<String>| {
            time.as_ref().map_or(String::new(), |text| {
                (text.parse::<Time>().unwrap().millis() / 1000).to_string()
            })
        };
        let holdings = self.answer(Some(at)).holdings;
        let span = |holding: &xdpd_proto::v1::Holding| {
            format!(
                "{} {} {}..{}",
                holding.holder,
                holding.prefix,
                seconds(&holding.added_at),
                seconds(&holding.ended_at)
            )
        };
        holdings.iter().map(span).collect()
    }
}

#[test]
fn any_past_moment_has_its_holders_whether_they_banned_or_listed() {
    let (mut story, one, net) =
        (Story::new(Bounds::DEFAULT), prefix("192.0.2.7"), prefix("192.0.2.0/24"));
    let ban =
        |from, to, reason: &str| Hold::new(Some(second(to)), second(from), reason.parse().ok());
    story.at(10, "list", |entries| *entries = list([net, prefix("::1")]));
    story.at(20, "jail", |entries| _ = entries.claim(one, &ban(20, 30, "scan")));
    story.at(25, "jail", |entries| _ = entries.claim(one, &ban(25, 45, "scan")));
    story.at(40, "list", |entries| *entries = list([one, prefix("::1")]));
    story.at(50, "jail", |entries| _ = entries.expire(second(50), 9));
    story.at(60, "list", |entries| *entries = list([net, prefix("::1")]));
    story.at(70, "jail", |entries| _ = entries.claim(one, &ban(70, 99, "scan")));
    story.at(80, "jail", |entries| _ = entries.claim(one, &ban(80, 90, "spam")));
    story.log.close();
    story.log = Log::new(story.dir.path(), Bounds::DEFAULT, story.now);
    story.log.append(&[], story.now);

    assert_eq!(story.held(5), [""; 0]);
    assert_eq!(story.held(35), ["list 192.0.2.0/24 10..40", "jail 192.0.2.7 20..45"]);
    assert_eq!(story.held(45), ["list 192.0.2.7 40..60"]);
    assert_eq!(story.held(75), ["list 192.0.2.0/24 60..", "jail 192.0.2.7 70..80"]);
    let now = story.answer(None);
    assert_eq!(now.holdings[1].reason(), "spam");
    let endings: Vec<_> = now.earlier.iter().map(|holding| holding.ending()).collect();
    assert_eq!(endings, ["replaced", "removed", "expired", "removed"]);
    assert!(!story.answer(Some(1)).beyond_history && story.answer(Some(0)).beyond_history);
}

#[test]
fn a_ban_that_comes_back_did_not_hold_meanwhile() {
    let (mut story, one) = (Story::new(Bounds::DEFAULT), prefix("192.0.2.7"));
    for (time, is_held) in [(10, true), (20, false), (30, true)] {
        story.at(time, "jail", |entries| {
            entries.put(one, is_held.then(|| Hold::new(None, second(10), None)))
        });
    }
    assert_eq!(
        [15, 25, 35].map(|time| story.held(time).concat()),
        ["jail 192.0.2.7 10..20", "", "jail 192.0.2.7 30.."]
    );
}

#[test]
fn the_oldest_events_go_by_age_and_by_size_and_an_answer_says_so() {
    let mut story = Story::new(Bounds { bytes: 256 << 10, seconds: 1000 });
    let hosts = |round: u32| {
        (0..5000).map(move |host| std::net::IpAddr::V4((round << 16 | host).into()).into())
    };
    for round in 1..=40 {
        story.at(round.into(), "list", |entries| {
            *entries = list(hosts(round).chain([prefix("192.0.2.7")]))
        });
    }
    let since = story.answer(None).history_since.parse::<Time>().unwrap();
    assert!((second(34)..second(40)).contains(&since), "{since}");
    assert_eq!((story.held(40), story.held(20)), (vec!["list 192.0.2.7 ..".into()], vec![]));
    assert!(story.answer(Some(20)).beyond_history);

    story.at(41, "list", |entries| *entries = list([]));
    assert_eq!(story.answer(None).earlier.len(), 1);
    story.at(1042, "list", |_| ());
    assert_eq!(story.answer(None).history_since, second(42).to_string());
    assert_eq!(story.log.about(prefix("192.0.2.7")).unwrap(), []);
    story.log.close();
    assert!(story.dir.path().join("history.db").metadata().unwrap().len() < 400 << 10);
}

#[test]
fn a_damaged_file_is_reported_and_left_alone() {
    let mut story = Story::new(Bounds::DEFAULT);
    let (path, garbage) = (story.dir.path().join("history.db"), "garbage ".repeat(999));
    std::fs::write(&path, &garbage).unwrap();
    story.at(10, "list", |entries| *entries = list([prefix("192.0.2.7")]));
    assert!(story.answer(Some(5)).beyond_history && story.answer(None).holdings.len() == 1);
    assert!(story.answer(None).note().contains("move the file away"));
    assert_eq!(std::fs::read_to_string(&path).unwrap(), garbage);

    std::fs::remove_file(path).unwrap();
    story.at(20, "list", |entries| *entries = list([]));
    assert_eq!((story.held(15), story.log.problem), (vec!["list 192.0.2.7 ..20".into()], None));
}

/// The release loaded 10.0.0.6 for `cron`, and a jail banned 10.0.0.5 and lifted that again.
#[test]
fn the_history_of_the_release_c71dbc1_opens_whole() {
    let dir = TempDir::new().unwrap();
    restore(dir.path(), include_bytes!("../../tests/samples/c71dbc1/history.db")).unwrap();
    let now: Time = "2027-01-03T00:00:00Z".parse().unwrap();
    let mut log = Log::new(dir.path(), Bounds::DEFAULT, now);
    log.append(&[], now);
    let mut sets = Layers::default().sets;
    let loader = "cron".parse::<xdpd_policy::Holder>().unwrap().for_load();
    *sets.get_mut(&Name::block()).unwrap().held_by_mut(&loader) = list([prefix("10.0.0.6")]);

    let lifted = answer::why(&log, &sets, prefix("10.0.0.5"), None, now).earlier.remove(0);
    assert_eq!(
        (&*lifted.holder, lifted.reason(), lifted.ending()),
        ("fail2ban:sshd", "guessing", "removed")
    );
    let loaded = answer::why(&log, &sets, prefix("10.0.0.6"), None, now).holdings.remove(0);
    assert!(loaded.holder == "cron" && loaded.added_at().starts_with("2027-01-02T19:29"));
}
