//! Tells `cargo xtask test` what `#[needs(...)]` and `#[also_on(...)]` say about each test.

use std::process::Command;

use xdpd_lab::Ran;

/// One attribute of one test.
pub struct Marks {
    pub test: &'static str,
    pub attribute: &'static str,
    pub words: &'static str,
}

inventory::collect!(Marks);

/// `cargo xtask test` runs this first, and reads the lines that it prints.
#[test]
fn each_mark_is_on_a_test() {
    let listing = Ran::of(Command::new(std::env::current_exe().unwrap()).arg("--list")).ok().stdout;
    println!();
    for Marks { test, attribute, words } in inventory::iter::<Marks> {
        let name = test.strip_prefix("kernel::").unwrap();
        assert!(listing.contains(&format!("{name}: test")), "{name} lacks #[test]");
        for word in words.split(',') {
            println!("mark {name} {attribute}({})", word.trim());
        }
    }
}
