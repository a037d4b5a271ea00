//! The attributes that say what a kernel test needs, and where else it runs.
//!
//! ```text
//! #[needs(host_tools, idle_cpus)]
//! #[test]
//! fn a_flood_is_stopped() { ... }
//! ```
//!
//! Each records its words in the test program, which prints them for `cargo xtask test`.
//! `xtask/src/tests/marks.rs` lists the words, and refuses any other.

use proc_macro::{TokenStream, TokenTree};

#[proc_macro_attribute]
pub fn needs(words: TokenStream, test: TokenStream) -> TokenStream {
    record("needs", &words, test)
}

#[proc_macro_attribute]
pub fn also_on(words: TokenStream, test: TokenStream) -> TokenStream {
    record("also_on", &words, test)
}

fn record(attribute: &str, words: &TokenStream, mut test: TokenStream) -> TokenStream {
    let is_fn =
        |token: &TokenTree| matches!(token, TokenTree::Ident(word) if word.to_string() == "fn");
    let name = test.clone().into_iter().skip_while(|token| !is_fn(token)).nth(1);
    let name = name.expect("this attribute belongs on a test function");
    let entry = format!(
        r#"xdpd_lab::marks::submit!(xdpd_lab::marks::Marks {{
            test: concat!(module_path!(), "::", stringify!({name})),
            attribute: "{attribute}",
            words: "{words}",
        }});"#
    );
    test.extend(entry.parse::<TokenStream>().expect("the words are not a plain list"));
    test
}
