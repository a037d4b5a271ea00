//! Feeds, from Debian's nginx and through its tinyproxy.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread;
use std::time::Duration;

use xdpd_lab::certificates::{authority, issue};
use xdpd_lab::{Background, Web, binary, eventually, within};
use xdpd_policy::Time;

use crate::lifecycle::startup::{NEEDED, with_only};
use crate::sets::holders::holdings;
use crate::support::probe::problems;
use crate::support::testbed::Testbed;

const LIST: &str = "203.0.113.1\n203.0.113.2\n203.0.113.3\n203.0.113.4\n";
const TOKEN: &str = "s3cr3tT0kenOfTheFeed";

fn config(keys: &str) -> String {
    format!("[interfaces.eth0]\n[sets.block]\n{keys}")
}

/// Starts the daemon with the service's capabilities, and with no proxy variables except those in
/// `environment`.
pub fn start(bed: &mut Testbed, environment: &[&str]) {
    bed.daemon.launcher = with_only(NEEDED);
    let proxies = ["all", "https", "http", "no"].map(|scheme| format!("{scheme}_proxy"));
    let unset = proxies
        .into_iter()
        .flat_map(|name| [format!("-u{}", name.to_uppercase()), format!("-u{name}")]);
    let words =
        ["env".into()].into_iter().chain(unset).chain(environment.iter().map(ToString::to_string));
    bed.daemon.launcher.splice(..0, words.map(Into::into));
    bed.daemon.resume();
}

fn serving(keys: &str, directives: &str) -> (Testbed, Web) {
    let mut bed = Testbed::stopped(1, &config(keys));
    let web = Web::start(&bed.lab, directives);
    web.publish("a.txt", LIST);
    start(&mut bed, &[]);
    (bed, web)
}

fn wait_for_entries(bed: &Testbed, entries: u64) {
    eventually(&format!("the set has {entries} entries"), || bed.entries("block") == entries);
}

#[needs(host_tools)]
#[test]
fn a_list_is_refreshed_by_conditional_requests_even_while_a_change_is_pending() {
    let (bed, web) = serving("urls = ['http://127.0.0.1/a.txt']\nrefresh = '1s'", "");
    wait_for_entries(&bed, 4);
    eventually("it has asked again", || web.requests().len() >= 2);
    assert_eq!(web.requests()[..2], ["127.0.0.1 /a.txt 200 -", "127.0.0.1 /a.txt 304 -"]);
    let age = Time::now().millis() as u64 / 1000
        - bed.metrics().sum("feed_last_success_timestamp_seconds set=block");
    assert!(age < 60);

    bed.ctl("rule add x --dport 1 --action drop --confirm 1h");
    web.publish("a.txt", LIST.replace(".4", ".5") + "2001:db8::/32\n");
    wait_for_entries(&bed, 5);
    for undoing in ["rollback", "reset", "set destroy block"] {
        bed.ctl(undoing);
        bed.drops_only(&["203.0.113.5", "2001:db8::1"], &["203.0.113.4"]);
    }
    bed.try_ctl("unblock 203.0.113.5").ends(1, &["comes from a feed"]);
    let earlier = holdings(&bed.json("why 203.0.113.4")["earlier"]);
    assert_eq!(earlier, ["block 203.0.113.4 feed listed in http://127.0.0.1/a.txt"]);
    assert!(!bed.ctl("export").stdout.contains("203.0.113"));

    // The old URL's list stays in force until the new URL has been fetched.
    bed.reload(&config("urls = ['http://127.0.0.1/b.txt']\nrefresh = '1s'"));
    eventually("the failure shows", || problems(&bed).contains("404"));
    bed.drops_only(&["203.0.113.5"], &[]);
    assert!(problems(&bed).contains("a former URL's list"));
    web.publish("b.txt", "198.51.100.1\n");
    wait_for_entries(&bed, 1);
    bed.reload(&config(""));
    assert_eq!((bed.entries("block"), problems(&bed)), (0, "".into()));
}

#[needs(host_tools)]
#[test]
fn a_bad_list_leaves_the_old_one_in_force_and_holds_up_no_other() {
    let keys = "urls = ['http://127.0.0.1/a.txt', 'http://127.0.0.1/b.txt']";
    let (bed, web) = serving(keys, "");
    wait_for_entries(&bed, 4);
    let gzip = {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(LIST.as_bytes()).unwrap();
        encoder.finish().unwrap()
    };
    eventually("the missing one has failed", || bed.metrics().sum("feed_failures_total") == 1);
    let (wide4, wide6) = (format!("{LIST}16.0.0.1/7\n"), format!("{LIST}2000::1/15\n"));
    for (number, (body, cause)) in (2..).zip([
        (&b"<html><body>Maintenance. You are 203.0.113.1</body></html>"[..], "an HTML or XML page"),
        (b"", "no addresses"),
        (b"203.0.113.1\n", "shrunk from 4 to 1"),
        (&gzip[..gzip.len() - 9], "cut off"),
        (wide4.as_bytes(), "min_prefix4 = 8"),
        (wide6.as_bytes(), "min_prefix6 = 16"),
    ]) {
        web.publish("a.txt", body);
        web.publish("b.txt", format!("198.51.100.{number}\n"));
        bed.try_ctl("reload --set block").ends(1, &["/a.txt has failed", cause]);
        bed.drops_only(&["203.0.113.4", &format!("198.51.100.{number}")], &["16.0.0.1", "2000::1"]);
        assert!(problems(&bed).contains(cause));
        let metrics = bed.metrics();
        assert_eq!(
            ["feed_failures_total", "feed_failing", "degraded"].map(|name| metrics.sum(name)),
            [number, 1, 1]
        );
    }
    bed.reload(&config(&format!("{keys}\nmin_prefix6 = 15")));
    wait_for_entries(&bed, 6);
    eventually("the problem is over", || problems(&bed).is_empty());

    web.publish("a.txt", "<html>Maintenance</html>");
    bed.reload(&config(&format!("{keys}\nmin_prefix6 = 15\nallow_empty = true\nmax_shrink = 1")));
    bed.try_ctl("reload --set block").ends(1, &["would be empty"]);
    assert_eq!(bed.entries("block"), 6);
}

#[needs(host_tools)]
#[test]
fn bogons_and_a_large_country_load_and_a_line_that_was_cut_off_does_not() {
    let (bed, web) = serving("urls = ['http://127.0.0.1/a.txt']\nmax_shrink = 1", "");
    web.publish("a.txt", include_str!("samples/bogons.txt"));
    bed.ctl("reload --set block");
    bed.drops_only(&["203.0.113.9", "240.0.0.1"], &["192.0.2.1"]);
    for line in ["192.0.1.0/2", "128.0.0.0/1", "0.0.0.0/0", "2a01:4f8::1/12", "::/0"] {
        web.publish("a.txt", format!("{LIST}{line}\n"));
        bed.try_ctl("reload --set block").ends(1, &["wider than"]);
    }
    web.publish("a.txt", format!("{LIST}192.0.1.0/2"));
    bed.try_ctl("reload --set block").ends(1, &["ends in the middle of a line"]);

    web.publish("geo.csv", "16.0.0.0/6,US\n214.0.0.0/7,US\n203.0.113.0/24,NZ\n");
    bed.reload(&config("urls = ['http://127.0.0.1/geo.csv']\ncountries = ['US']"));
    bed.ctl("reload --set block");
    bed.drops_only(&["19.0.0.1", "215.0.0.1"], &["203.0.113.9"]);
}

#[needs(host_tools)]
#[test]
fn a_rollback_takes_back_the_list_of_its_options_and_a_url_takes_its_list_along() {
    let urls = "urls = ['http://127.0.0.1/missing', 'http://127.0.0.1/geo.csv']";
    let (bed, web) = serving(&format!("{urls}\ncountries = ['NZ']"), "");
    web.publish("geo.csv", "203.0.113.1,NZ\n203.0.113.2,AU\n203.0.113.3,AU\n");
    bed.try_ctl("reload --set block");
    bed.configure(&config(&format!("{urls}\ncountries = ['AU']")));
    bed.ctl("reload --confirm 1h");
    wait_for_entries(&bed, 2);
    drop(web);
    bed.ctl("rollback");
    bed.drops_only(&["203.0.113.1"], &["203.0.113.2"]);
    bed.reload(&config("urls = ['http://127.0.0.1/missing']"));
    assert_eq!(bed.entries("block"), 0);
}

#[needs(host_tools)]
#[test]
fn a_start_uses_the_stored_copy_and_keeps_to_the_schedule() {
    let (mut bed, web) = serving("urls = ['http://127.0.0.1/a.txt']", "");
    eventually("it is fetched", || bed.json("status")["feeds"][0]["last_success_at"].is_string());
    bed.ctl("reload --set block");
    for _ in 0..3 {
        bed.daemon.reboot();
        bed.drops_only(&["203.0.113.1"], &[]);
    }
    bed.ctl("reload");
    assert!(!within(Duration::from_secs(1), || web.requests().len() > 2), "{:?}", web.requests());
    drop(web);

    // This server first stalls, and then cuts its response body short.
    let listener = TcpListener::bind("127.0.0.1:80").unwrap();
    bed.configure(&config("urls = ['http://127.0.0.1/a.txt']\nskip_invalid = true"));
    bed.daemon.reboot();
    let (mut connection, _) = listener.accept().unwrap();
    BufReader::new(&connection).lines().map_while(Result::ok).find(String::is_empty);
    bed.ctl("block 198.51.100.1");
    bed.drops_only(&["203.0.113.4", "198.51.100.1"], &[]);
    write!(connection, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{}", LIST.len(), &LIST[..36])
        .unwrap();
    drop(connection);
    eventually("the failure shows", || problems(&bed).contains("the download was cut off"));
    bed.drops_only(&["203.0.113.4"], &[]);
}

#[needs(host_tools, little_cpu)]
#[test]
fn a_busy_server_is_left_alone_for_as_long_as_it_asks() {
    let busy = |path, wait| {
        format!("location /{path} {{ add_header Retry-After '{wait}' always; return 429; }}")
    };
    let date = httpdate::fmt_http_date(std::time::SystemTime::now() + Duration::from_secs(7200));
    let directives =
        busy("seconds", "7200") + &busy("date", &date) + "location /down { return 503; }";
    let keys = "urls = ['http://127.0.0.1/seconds', 'http://127.0.0.1/date', 'http://127.0.0.1/down']\nrefresh = '1s'";
    let (mut bed, web) = serving(keys, &directives);
    let count = |path: &str| web.requests().iter().filter(|request| request.contains(path)).count();
    eventually("the one that is down was asked again", || count("down") == 2);
    bed.daemon.reboot();
    eventually("and again", || count("down") == 3);
    assert_eq!(["seconds", "date"].map(count), [1, 1]);
    for feed in &bed.json("status")["feeds"].as_array().unwrap()[..2] {
        let next: Time = feed["next_try_at"].as_str().unwrap().parse().unwrap();
        assert!((7000..8000).contains(&Time::now().until(next).as_secs()), "{feed}");
    }
}

#[needs(host_tools)]
#[test]
fn a_token_goes_to_its_own_host_alone_and_shows_nowhere() {
    let directives = "absolute_redirect off;
        location /old/ { return 302 ../near; }
        location /near { return 307 http://127.0.0.2/a.txt; }
        location /echo { return 200 '192.0.2.1\\n$http_x_token\\n$arg_key\\n'; }
        location /loop { return 302 /loop; }";
    let keys = format!(
        "urls = ['http://127.0.0.1/old/list', 'http://127.0.0.1/echo?key={TOKEN}', \
                 'http://me:{TOKEN}@127.0.0.1/loop']\nheaders_file = 'headers'"
    );
    let (bed, web) = serving(&keys, directives);
    eventually("the missing file shows", || {
        problems(&bed).matches("cannot read headers_file").count() == 3
    });
    bed.lab.write("headers", format!("# Ours\r\n{TOKEN}\r\n"));
    let mut outputs =
        vec![bed.try_ctl("reload --set block").ends(1, &["line 2 is no header"]).stderr];
    bed.lab.write("headers", format!("\u{feff}X-Token: {TOKEN}\r\n"));
    outputs.push(
        bed.try_ctl("reload --set block").ends(1, &["line 2: \"***", "more than 5 times"]).stderr,
    );
    let expected = [
        format!("127.0.0.1 /old/list 302 {TOKEN}"),
        format!("127.0.0.1 /near 307 {TOKEN}"),
        "127.0.0.2 /a.txt 200 -".into(),
    ];
    assert!(
        expected.iter().all(|request| web.requests().contains(request)),
        "{:?}",
        web.requests()
    );
    bed.drops_only(&["203.0.113.1"], &["192.0.2.1"]);

    let lines = ["status", "status -o json", "export", "why 203.0.113.1", "set list block"];
    outputs.extend(
        lines.map(|line| bed.ctl(line).stdout).into_iter().chain([bed.log(), bed.scrape()]),
    );
    assert!(!outputs.concat().contains(&TOKEN[..6]), "{outputs:#?}");
    bed.lab.write("xdpd.toml", bed.ctl("export").stdout);
    bed.try_ctl("reload").ends(1, &["put it back"]);
}

#[needs(host_tools)]
#[test]
fn https_is_verified_and_goes_through_the_proxy_in_the_environment() {
    let mut bed = Testbed::stopped(
        1,
        &config("urls = ['https://127.0.0.1/a.txt', 'https://127.0.0.1/plain']"),
    );
    ["ca", "other"].iter().for_each(|name| authority(&bed.lab, name));
    issue(&bed.lab, "ca", "web", "/CN=web");
    let tls = "listen 443 ssl; ssl_certificate web.pem; ssl_certificate_key web.key; gzip on; gzip_types *;
               location /plain { return 301 http://127.0.0.1/a.txt; }";
    let web = Web::start(&bed.lab, tls);
    web.publish("a.txt", LIST);
    let trusting = |name| format!("SSL_CERT_FILE={}/{name}.pem", bed.lab.dir().display());
    let [ca, other] = ["ca", "other"].map(trusting);
    start(&mut bed, &[&other]);
    bed.try_ctl("reload --set block").ends(1, &["certificate"]);
    bed.daemon.stop();

    let mut tinyproxy = Command::new(binary("debian/tinyproxy-bin/usr/bin/tinyproxy"));
    let settings = bed
        .lab
        .write("tinyproxy.conf", "Port 3128\nListen 127.0.0.1\nTimeout 30\nLogLevel Connect\n");
    let proxy = Background::start(tinyproxy.args(["-d", "-c"]).arg(settings));
    eventually("the proxy listens", || TcpStream::connect("127.0.0.1:3128").is_ok());
    start(&mut bed, &[&ca, "https_proxy=http://127.0.0.1:3128"]);
    bed.try_ctl("reload --set block").ends(1, &["from HTTPS to plain HTTP"]);
    bed.drops_only(&["203.0.113.1"], &[]);
    proxy.says("CONNECT 127.0.0.1:443");
}

#[needs(host_tools)]
#[test]
fn a_country_of_a_million_prefixes_is_an_ordinary_set_and_bans_go_on_meanwhile() {
    let keys = "urls = ['http://127.0.0.1/geo.csv']\ncolumn = 'network'\ncountries = ['NZ']";
    let (bed, web) = serving(keys, "");
    let row = |number: u32| {
        format!(
            "{},{}/30\n",
            if number % 11 == 10 { "AU" } else { "NZ" },
            std::net::Ipv4Addr::from((11 << 24) + number * 8)
        )
    };
    web.publish(
        "geo.csv",
        "country,network\n".to_owned() + &(0..1_100_000).map(row).collect::<String>(),
    );
    let bans = thread::scope(|scope| {
        let refresh = scope.spawn(|| bed.ctl("reload --set block"));
        let ban = |number: &u32| drop(bed.ctl(&format!("block 2001:db8::{number:x}")));
        (1..10_000).inspect(ban).take_while(|_| !refresh.is_finished()).count() as u64 + 1
    });
    assert_eq!(bed.entries("block"), 1_000_000 + bans);
    bed.drops_only(&["11.0.0.3", "2001:db8::1"], &["11.0.0.4", "11.0.0.80"]);
}
