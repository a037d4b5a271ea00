//! A config that configuration management has put together from drop-ins.

use std::fs;

use crate::support::probe::problems;
use crate::support::testbed::Testbed;

const MAIN: &str = "include = ['conf.d/*.toml']\n[interfaces.eth0]\n";
const FRIENDS: &str = "[[rules]]\nname = 'friends'\nsrc = '203.0.113.1'\naction = 'pass'\n";
const FOES: &str = "[sets.foes]\nfiles = ['../lists/*.txt']\nmax_shrink = 0.5\n\n\
                    [[rules]]\nname = 'foes'\nsrc = '@foes'\naction = 'drop'\n";

fn assembled() -> Testbed {
    let mut bed = Testbed::stopped(1, MAIN);
    ["conf.d", "lists"].iter().for_each(|folder| fs::create_dir(bed.path(folder)).unwrap());
    for (name, text) in [
        ("conf.d/20-foes.toml", FOES),
        ("conf.d/10-friends.toml", FRIENDS),
        ("conf.d/.20-foes.toml", "an editor's copy"),
        ("conf.d/20-foes.toml.dpkg-old", "an old one"),
        ("lists/a.txt", "203.0.113.0/24\n"),
        ("lists/b.txt", "198.51.100.1\n198.51.100.2\n"),
    ] {
        bed.lab.write(name, text);
    }
    bed.daemon.resume();
    bed
}

fn assert_policy_in_force(bed: &Testbed) {
    bed.drops_only(&["203.0.113.2", "198.51.100.1"], &["203.0.113.1"]);
}

#[test]
fn drop_ins_merge_in_name_order_and_errors_name_their_places() {
    let mut bed = assembled();
    assert_policy_in_force(&bed);
    let tried = bed.ctl("explain --config xdpd.toml --src 198.51.100.2").stdout;
    assert!(tried.contains("198.51.100.2 in @foes"), "{tried}");
    for (text, words) in [
        (
            "\n\n[sets.foes]",
            &["30.toml: line 3: two sets are named foes", "20-foes.toml: line 1"][..],
        ),
        (FRIENDS, &["30.toml: line 2: two rules are named friends", "10-friends.toml: line 2"]),
        ("[interfaces.eth0]", &["30.toml: line 1", "xdpd.toml: line 3"]),
        ("[pools.a]\n\n[pools.a]", &["30.toml: line 3", "line 1"]),
        ("[[rules]]\nname = 'x'\naction = 'cpu:none'", &["30.toml: line 3", "no pool none"]),
        ("[sets.x]\nfiles = ['*.csv']", &["30.toml: line 2", "no file matches"]),
        ("include = ['more']", &["30.toml: line 1", "cannot include others"]),
        ("sets.x.urls = 'http://a.example/?key=1'", &["30.toml: line 1", "string \"...\""]),
        ("version = 2", &["30.toml: line 1", "not 2"]),
        ("\nnonsense", &["30.toml: line 2"]),
    ] {
        bed.lab.write("conf.d/30.toml", text);
        bed.try_ctl("reload").ends(1, words);
    }
    bed.daemon.reboot();
    assert!(problems(&bed).contains("running the last good policy"));
    assert_policy_in_force(&bed);

    fs::remove_dir_all(bed.path("conf.d")).unwrap();
    bed.try_ctl("reload").ends(1, &["conf.d is gone"]);
    fs::create_dir(bed.path("conf.d")).unwrap();
    bed.lab.write("xdpd.toml", bed.ctl("export").stdout);
    bed.ctl("reload");
    assert_policy_in_force(&bed);
}

#[test]
fn a_drop_in_is_rolled_back_like_the_file_and_a_pattern_finds_new_lists() {
    let mut bed = assembled();
    bed.lab.write("conf.d/05.toml", "[[rules]]\nname = 'all'\naction = 'drop'");
    bed.ctl("reload --confirm 1h");
    bed.drops_only(&["203.0.113.1"], &[]);
    bed.ctl("rollback");
    bed.daemon.reboot();
    bed.try_ctl("reload").ends(1, &["was rolled back"]);
    assert_policy_in_force(&bed);

    bed.lab.write("lists/c.txt", "192.0.2.77\n");
    assert!(bed.ctl("reload --set foes").stdout.contains("1 added, 0 removed"));
    ["a", "b"]
        .iter()
        .for_each(|name| fs::remove_file(bed.path(&format!("lists/{name}.txt"))).unwrap());
    bed.try_ctl("reload --set foes").ends(1, &["shrunk from 4 to 1"]);
    assert_policy_in_force(&bed);
}
