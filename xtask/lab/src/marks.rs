//! Tells `cargo xtask test` what `#[needs(...)]` and `#[also_on(...)]` say about each test.

use std::process::Command;

pub use inventory::submit;

use crate::Ran;

/// One attribute of one test.
pub struct Marks {
    /// The test's path, starting with the name of the test program.
    pub test: &'static str,
    pub attribute: &'static str,
    pub words: &'static str,
}

inventory::collect!(Marks);

/// Checks that each mark is on a test, and prints it. Every test program calls this from its test
/// `each_mark_is_on_a_test`, which `cargo xtask test` runs first.
pub fn check_and_print() {
    let listing = Ran::of(Command::new(std::env::current_exe().unwrap()).arg("--list")).ok().stdout;
    println!();
    for Marks { test, attribute, words } in inventory::iter::<Marks> {
        let (_, name) = test.split_once("::").unwrap();
        assert!(listing.contains(&format!("{name}: test")), "{name} lacks #[test]");
        for word in words.split(',') {
            println!("mark {name} {attribute}({})", word.trim());
        }
    }
}
