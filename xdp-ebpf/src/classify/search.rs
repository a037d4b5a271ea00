//! Finds the first rule that all of a packet's rows have, where there are more than 64 rules.

use xdpd_abi::context::{Context, Search};
use xdpd_abi::fields::{Field, Lookup};
use xdpd_abi::tables::{
    ACTIONS, Action, AddressRow, CHUNK_WORDS, CHUNKS, Directory, MAX_WORDS, Selector, WideRow,
    bit_slot,
};

use crate::sys::barriers::{hide_from_compiler, reload};
use crate::sys::frame::Frame;
use crate::sys::programs::global_fn;
use crate::sys::settings::on;
use crate::sys::tables::{Bank, constants, interface};

/// The verifier walks every turn of a loop, but a global function only once. So a call takes this
/// many steps, which is enough for nearly every packet, and a longer search calls again.
const STEPS_PER_CALL: usize = 20;
/// Each step takes one summary word or one candidate, and a last one finds the end.
const MOST_STEPS: usize = MAX_WORDS + MAX_WORDS / 64 + 1;

#[inline(always)]
pub fn action_at(position: u64) -> u64 {
    ACTIONS as u64 + position * size_of::<Action>() as u64
}

/// The offset of the rule's action. The context has the rows, and `go_on` is a function below.
#[inline(always)]
pub fn run(context: &mut Context, go_on: impl Fn(&mut Context) -> u32) -> Option<u64> {
    let search = &mut context.search;
    (search.candidates, search.next_group) = (0, 0);
    (search.best, search.best_priority) = (0, u32::MAX);
    // The bound is hidden so that the compiler does not unroll the loop.
    for _ in 0..hide_from_compiler(MOST_STEPS.div_ceil(STEPS_PER_CALL) as u64) {
        if go_on(context) == 0 {
            break;
        }
    }
    Some(context.search.best.into()).filter(|&offset| offset != 0)
}

global_fn! {
    /// Zero once the search is over.
    pub fn go_on as xdpd_search(_frame: &Frame, context: &mut Context) {
        steps(context, |_, _, bits| bits)
    }
}

global_fn! {
    /// The same among the rules whose priority is worse than `passed`.
    pub fn go_on_after as xdpd_search_after(_frame: &Frame, context: &mut Context, passed) {
        steps(context, |bank, word, bits| bits & later_in_word(bank, word, passed))
    }
}

/// `narrow` takes a word's number and its matches to those that count.
#[inline(always)]
fn steps(context: &mut Context, narrow: impl Fn(Bank, u64, u64) -> u64) -> u32 {
    if !on!(uses.many_rules) {
        return 0;
    }
    let selector = Selector(context.selector);
    let (bank, own_row) = (Bank::of(selector), &interface(selector).row);
    (0..STEPS_PER_CALL).all(|_| step(&mut context.search, bank, own_row, &narrow)).into()
}

/// A word's rules are in order, so those after `passed` are found by bisection, with no branch.
#[inline(always)]
fn later_in_word(bank: Bank, word: u64, passed: u64) -> u64 {
    let is_passed = |position: u64| {
        let priority = bank.at::<Action>(action_at(word * 64 + position)).priority;
        hide_from_compiler(u64::from(priority).wrapping_sub(passed).wrapping_sub(1)) >> 63
    };
    let mut first = 0;
    for power in (0..6).rev() {
        first += is_passed(first + (1 << power) - 1) << power;
    }
    (u64::MAX << (first & 63)) << is_passed(first)
}

/// Rules that depend on the same field share words, so few words survive the summaries. Words are
/// in the order of their best rule, so the search ends at one that cannot beat the match.
///
/// The state is read from memory each time, so that the verifier does not tell paths apart by it.
#[inline(always)]
fn step(
    search: &mut Search,
    bank: Bank,
    own_row: &u64,
    narrow: impl Fn(Bank, u64, u64) -> u64,
) -> bool {
    let directory: &Directory = bank.fixed::<_, 0>();
    let (candidates, next_group) = (reload(&search.candidates), reload(&search.next_group));
    let is_too_late = |word: u64| {
        u32::from(directory.word_priorities[word as usize % MAX_WORDS]) > search.best_priority
    };
    if candidates == 0 {
        if next_group * 64 >= directory.words || is_too_late(next_group * 64) {
            return false;
        }
        search.candidates = intersect(
            search,
            (bank, own_row),
            |row| *bank.at(row + next_group * 8),
            |row| if_equal(row.word / 64, next_group) & 1 << (row.word % 64),
        );
        search.next_group = next_group + 1;
        return true;
    }
    let word = (next_group - 1) * 64 + lowest_bit(candidates);
    if is_too_late(word) {
        return false;
    }
    search.candidates = candidates & (candidates - 1);
    let bits = intersect(
        search,
        (bank, own_row),
        |row| wide_word(bank, row, word),
        |row| if_equal(row.word, word) & row.bits,
    );
    let bits = narrow(bank, word, bits);
    if bits != 0 {
        let action = action_at(word * 64 + lowest_bit(bits));
        let priority = bank.at::<Action>(action).priority.into();
        if priority < reload(&search.best_priority) {
            (search.best, search.best_priority) = (action as u32, priority);
        }
    }
    true
}

/// The AND of one word of every row. Copies of the offsets would overflow the stack.
#[inline(always)]
fn intersect(
    search: &Search,
    (bank, own_row): (Bank, &u64),
    word_of: impl Fn(u64) -> u64,
    own_part: impl Fn(&AddressRow) -> u64,
) -> u64 {
    let mut bits = word_of(*own_row);
    macro_rules! narrow {
        ($field:ident if $is_its_turn:expr) => {{
            const FIELD: Field = Field::$field;
            if $is_its_turn && on!(uses.fields[FIELD as usize]) {
                let offset = reload(&search.rows[FIELD as usize]).into();
                let word = if FIELD.lookup() == Lookup::Trie {
                    let row: &AddressRow = bank.at(offset);
                    word_of(row.shared.into()) | own_part(row)
                } else {
                    word_of(offset)
                };
                let of_sets = |side: usize| word_of(reload(&search.set_rows[side]).into());
                bits &= match FIELD.side() {
                    Some(0) if on!(uses.sets[0]) => word | of_sets(0),
                    Some(1) if on!(uses.sets[1]) => word | of_sets(1),
                    _ => word,
                };
            }
        }};
    }
    macro_rules! narrow_all {
        ($($field:ident $key:ident $details:tt)+) => {
            $(narrow!($field if Field::$field.is_common());)+
            if on!(uses.rare_fields) {
                $(narrow!($field if Field::$field.is_rare());)+
            }
        };
    }
    xdpd_abi::match_fields!(narrow_all);
    bits
}

/// All ones or none. A branch would be mispredicted, and would double the verifier's work.
#[inline(always)]
fn if_equal(one: u32, other: u64) -> u64 {
    (hide_from_compiler(u64::from(one) ^ other).wrapping_sub(1) as i64 >> 63) as u64
}

#[inline(always)]
fn wide_word(bank: Bank, row: u64, word: u64) -> u64 {
    let chunk = bank.at::<WideRow>(row).chunks[word as usize / CHUNK_WORDS % CHUNKS];
    *bank.at(u64::from(chunk) + word % CHUNK_WORDS as u64 * 8)
}

/// BPF has no instruction for this.
#[inline(always)]
fn lowest_bit(bits: u64) -> u64 {
    constants().bit_positions[bit_slot(bits & bits.wrapping_neg())].into()
}
