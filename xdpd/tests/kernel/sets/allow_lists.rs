//! A feed that is used as an allow list must be fetched before the policy takes effect, or the
//! empty set would drop everyone.

use xdpd_lab::{Ran, Web, eventually};

use crate::sets::feeds::start;
use crate::support::probe::problems;
use crate::support::testbed::Testbed;

const HOME: &str = "203.0.113.1";
const ABROAD: &str = "198.51.100.1";
const SET: &str = "sets.home.urls = ['http://127.0.0.1/home.txt']";
/// Each of these policies passes `HOME` and drops `ABROAD`.
const POLICIES: [&str; 4] = [
    "interfaces.eth0 = {}\nrules = [{ name = 'r', src = '!@home', action = 'drop' }]",
    "interfaces.eth0.default = 'drop'\nrules = [{ name = 'r', src = '@home', action = 'pass' }]",
    "interfaces.eth0 = {}
     rules = [{ name = 'r', src = '@home', action = 'pass' }, { name = 's', action = 'drop' }]",
    "interfaces.eth0 = {}\nsets.block = { entries = ['192.0.0.0/3'], exclude = ['@home'] }",
];

fn without_a_list(config: &str) -> (Testbed, Web) {
    let bed = Testbed::stopped(1, config);
    let web = Web::start(&bed.lab, "");
    (bed, web)
}

#[needs(host_tools)]
#[test]
fn a_reload_fetches_first_and_is_refused_if_that_fails() {
    let (mut bed, web) = without_a_list("interfaces.eth0 = {}");
    start(&mut bed, &[]);
    for (number, policy) in POLICIES.iter().enumerate() {
        let file = format!("{number}.txt");
        bed.configure(&format!("{policy}\n{}", SET.replace("home.txt", &file)));
        for line in ["reload --dry-run", "reload"] {
            bed.try_ctl(line).ends(1, &["set home", "404", "would be dropped"]);
        }
        bed.drops_only(&[], &[HOME, ABROAD]);

        web.publish(&file, HOME);
        bed.ctl("reload");
        bed.drops_only(&[ABROAD], &[HOME]);
        assert_eq!(problems(&bed), "");
        bed.reload("interfaces.eth0 = {}");
        let fetches = web.requests().into_iter().filter(|line| line.contains(&file));
        assert_eq!(fetches.count(), 3, "one for each command");
    }
}

#[needs(host_tools)]
#[test]
fn a_runtime_rule_has_to_wait_for_the_list_and_a_deny_list_holds_up_nothing() {
    let (mut bed, web) = without_a_list("interfaces.eth0 = {}");
    start(&mut bed, &[]);
    bed.reload(&format!(
        "interfaces.eth0 = {{}}\n{SET}\nrules = [{{ name = 'r', src = '@home', dport = 1, action = 'drop' }}]"
    ));
    let line = "rule add abroad --src !@home --action drop";
    bed.try_ctl(line).ends(1, &["has not been fetched", "reload --set home"]);
    web.publish("home.txt", HOME);
    bed.ctl("reload --set home");
    bed.ctl(line);
    bed.drops_only(&[ABROAD], &[HOME]);
}

#[needs(host_tools)]
#[test]
fn a_start_runs_the_stored_policy_until_the_list_has_come() {
    let (mut bed, web) = without_a_list("interfaces.eth0 = {}");
    start(&mut bed, &[]);
    bed.configure(&format!("{}\n{SET}", POLICIES[0]));
    bed.daemon.reboot();
    eventually("the cause shows", || problems(&bed).contains("404"));
    bed.drops_only(&[], &[HOME, ABROAD]);
    web.publish("home.txt", HOME);
    eventually("the config is in force", || problems(&bed).is_empty());
    bed.drops_only(&[ABROAD], &[HOME]);
}

#[needs(host_tools)]
#[test]
fn a_first_start_fetches_the_list_or_fails_without_pestering_the_server() {
    let (mut bed, web) = without_a_list(&format!("{}\n{SET}", POLICIES[0]));
    for _ in 0..3 {
        Ran::of(bed.command().env("NO_PROXY", "*")).ends(1, &["set home", "404"]);
    }
    assert_eq!(web.requests().len(), 1);
    web.publish("other.txt", HOME);
    bed.configure(&format!("{}\n{}", POLICIES[0], SET.replace("home.txt", "other.txt")));
    start(&mut bed, &[]);
    bed.drops_only(&[ABROAD], &[HOME]);
    assert_eq!(problems(&bed), "");
}

#[needs(host_tools)]
#[test]
fn a_list_in_force_may_gain_a_url_that_is_down() {
    let (mut bed, web) = without_a_list(&format!("{}\n{SET}", POLICIES[0]));
    web.publish("home.txt", HOME);
    start(&mut bed, &[]);
    let both = SET.replace("']", "', 'http://127.0.0.1/down.txt']");
    bed.reload(&format!("{}\n{both}", POLICIES[0]));
    eventually("the cause shows", || problems(&bed).contains("404"));
    bed.drops_only(&[ABROAD], &[HOME]);
}
