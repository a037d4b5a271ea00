use super::*;

const SECOND_COLUMN: &str = include_str!("faults/second-column.csv");

#[test]
fn the_column_goes_by_number_or_header_and_a_refusal_names_it() {
    for flags in ["column=2", "column=address", "column=ADDRESS"] {
        assert_eq!(with(flags, SECOND_COLUMN), "192.0.2.7 192.0.2.8");
    }
    refused_with("", SECOND_COLUMN, "--column 2 (column = 2 in the config)");
    refused_with("", "01.02.2030 10:00;x;192.0.2.7\n", "--column 3");
    refused_with("column=ip", SECOND_COLUMN, "\"seen, address, port\"");
    refused_with("column=3", SECOND_COLUMN, "line 2: column 3: \"443\"");
    refused_with("column=9", SECOND_COLUMN, "this row has one in column 2");
    refused_with("column=2", "x,192.0.2.7:80\n", "add --format words");
    assert_eq!(with("column=2 format=words", "::1,192.0.2.7:80\n"), "192.0.2.7");
    assert_eq!(with("column=2 format=ranges", "x,192.0.2.0,192.0.2.3\n"), "192.0.2.0/30");
}

#[test]
fn a_table_as_a_spreadsheet_saves_it_gives_the_clean_result() {
    for delimiter in [",", ";", "\t", "|"] {
        for ending in ["\n", "\r\n", "\r"] {
            let table = "\u{feff}Bans of 01.02.2030~~\n\nnote~ip~hits\n\"a, \"\"b\"\"\n# c; d\"~192.0.2.7~3\n\
                         # x~192.0.2.9\n~ 2001:db8::/32 ~4\n~~\nTotal~~7\n";
            let table = table.replace('~', delimiter).replace('\n', ending);
            assert_eq!(with("column=ip", &table), "192.0.2.7 2001:db8::/32", "{table:?}");
            assert_eq!(warnings_with("column=2", &table), ["line 9: left out a totals row"]);
        }
    }
    assert_eq!(with("column=dst_ip", "# list\n# seen,dst_ip\n2030,192.0.2.7\n"), "192.0.2.7");
    assert_eq!(with("column=1", "::1,XSS <body onload>\n::2,\"a\n<html>\"\n"), "::1 ::2");
    assert_eq!(with("column=2", "  12   192.0.2.7\n   3   ::1\n"), "192.0.2.7 ::1");
    assert_eq!(warnings_with("", "192.0.2.7,3\nTotal,3\n"), ["line 2: left out a totals row"]);
}

#[test]
fn no_row_of_a_table_vanishes() {
    refused_with("column=1", "\n::1,a\n::2,\"b\n::3,c\n", "line 3: a quote opens here");
    let endless = format!("::1,\"{}", "words\n".repeat(200_000));
    refused_with("column=1", endless, "line 1: a quote opens here and is not closed");
    refused_with("column=2", "a,192.0.2\nb,::1\n", "line 1: column 2: \"192.0.2\"");
    refused_with("column=2", "a,::1\n\n\nb,\n", "line 4: column 2: \"\"");
    refused_with("column=2", "<html>\nyou,192.0.2.7\n", "line 1: this is an HTML");
    refused_with("column=ip", "{\"ip\": \"::1\"}", "--json-field");
    refused_with("", "::1,\"two\nlines\"\n", "--column 1");
}

#[test]
fn rows_are_chosen_by_country_and_autonomous_system() {
    let ranges = "192.0.2.0\t192.0.2.3\t64496\tNZ\tA, B\n192.0.2.4\t192.0.2.7\t64497\tAU\tC\n\
                  192.0.2.8\t192.0.2.9\t0\tNone\tNot routed\n";
    assert_eq!(with("format=ranges countries=nz", ranges), "192.0.2.0/30");
    assert_eq!(with("format=ranges asns=AS64497,1", ranges), "192.0.2.4/30");
    assert_eq!(
        warnings_with("format=ranges countries=UK,AU", ranges),
        ["the list has no network of UK"]
    );
    refused_with("format=ranges countries=NZ asns=64497", ranges, "no network of NZ, AS64497");
    refused_with("countries=NZ", ranges, "--format ranges");
    refused_with("countries=NZ", "192.0.2.0/24,7\n", "no column of country codes");
    assert_eq!(with("countries=NO", "::1,no,SE\n::2,yes,NO\n::3,yes,SE\n"), "::2");
    let warnings = warnings_with("countries=NZ", "::1,NZ\n::2,NZ.\n");
    assert!(warnings[0].starts_with("line 2: left out a row whose country"));
    refused_with("countries=NZ", "", "--allow-empty");
    // California is not Canada.
    assert_eq!(with("countries=CA", "::1,,CA\n::2,US,CA\n::3,CA,ON\n"), "::3");
    assert_eq!(with("countries=CA", "net,region,Country Code\n::2,CA,US\n::3,ON,CA\n"), "::3");
    assert_eq!(with("asns=7", "net,hits,asn\n::2,7,1\n::3,1,7\n"), "::3");
}

#[test]
fn a_comment_is_no_header_and_unknown_values_hide_no_column() {
    let geofeed = "# Example Inc., United States, daily\n::1,NZ,\n::2,AU,\n";
    assert_eq!(with("countries=NZ", geofeed), "::1");
    assert_eq!(with("countries=NZ", "net,country\n::1,N/A\n::2,N/A\n::3,NZ\n"), "::3");
    assert_eq!(with("asns=7", "net,asn\n::1,NA\n::2,NA\n::3,7\n"), "::3");
    refused_with("countries=NZ", "net,region\n::1,NZ\n", "change its header to `country`");
    for header in ["net,us_state", "net,US State Code", "net,usState", "# net, state"] {
        refused_with("countries=CA", format!("{header}\n::1,CA\n"), "no column of country codes");
    }
}

#[test]
fn a_column_of_names_does_not_hide_the_column_of_codes() {
    let table = include_str!("faults/country-name.csv");
    for flags in ["countries=NZ", "asns=64496"] {
        let (loaded, summary) = load(table, &options(flags)).unwrap();
        assert_eq!((&*loaded, summary.warnings), ("192.0.2.0/24", vec![]));
    }
    // SA is Saudi Arabia, South America and South Australia.
    for header in ["continent,Country,ISO2", "state,country,country", "Region,Country Name,geo"] {
        let table = format!("net,{header}\n::1,SA,Elsewhere,BR\n::2,AS,Saudi Arabia,SA\n");
        assert_eq!(with("countries=SA", table), "::2", "{header}");
    }
    assert_eq!(with("asns=7", "net,asn,hits,AS number\n::1,One,7,1\n::2,Seven,1,7\n"), "::2");
    let only_names = "net,country,state\n::1,United States,CA\n";
    refused_with("countries=CA", only_names, "column 2 has text like \"United States\"");
    refused_with("asns=7", "net,as,hits\n::1,Example Ltd,7\n", "column 2 has text like");
}
