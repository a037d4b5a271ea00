//! The first byte picks the options, and the rest is the list.

#![no_main]

use xdpd_lists::{Block, Family, Format, Options, Prefix};

const FORMATS: [Format; 5] =
    [Format::Auto, Format::Ranges, Format::Words, Format::Rir, Format::Mmdb];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&flags, list)) = data.split_first() else { return };
    let options = Options {
        format: FORMATS[usize::from(flags >> 5) % FORMATS.len()],
        column: "2".parse().ok().filter(|_| flags & 1 != 0),
        countries: "NZ".parse().into_iter().filter(|_| flags & 16 != 0).collect(),
        asns: Vec::new(),
        skip_invalid: flags & 2 != 0,
        allow_empty: flags & 4 != 0,
        json_field: (flags & 8 != 0).then(|| "ip".into()),
    };
    check_list(list, &options);
    if let Ok(text) = xdpd_lists::decode_text(list) {
        check_block(&text);
    }
});

fn check_list(list: &[u8], options: &Options) {
    let earlier = Prefix::everything(Family::V4);
    let mut out = vec![earlier];
    match xdpd_lists::read(list, options, &mut out) {
        Ok(summary) => {
            assert_eq!((out[0], out.len() as u64), (earlier, summary.entries + 1));
            assert!(options.allow_empty || summary.entries > 0 || !summary.expiring.is_empty());
            assert!(options.skip_invalid || summary.skipped == 0);
            summary.warnings.iter().for_each(|warning| check_message(warning));
        }
        Err(error) => {
            assert_eq!(out, [earlier]);
            check_message(&error.cause);
        }
    }
}

fn check_block(text: &str) {
    match text.parse::<Block>() {
        Ok(block) => {
            let mut listed = Vec::new();
            xdpd_lists::read(block.to_string().as_bytes(), &Options::default(), &mut listed)
                .expect("a block's own text is a list");
            assert!(block.prefixes().eq(listed));
        }
        Err(message) => check_message(&message),
    }
}

fn check_message(message: &str) {
    assert!(message.len() < 2048 && !message.contains(char::is_control), "{message:?}");
}
