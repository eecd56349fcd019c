//! Operations among the lanes of a warp.

use super::EXCHANGE_WORDS;
use super::group::{Threads, WARP, lanes};
use crate::artifact::Collective;

pub type Words = [u64; EXCHANGE_WORDS];

/// Completes the operation for every set of lanes whose members have all come, and gives those.
/// Members that have exited, or never existed, are not waited for.
pub fn complete(
    collective: Collective,
    waiting: &Threads,
    live: &Threads,
    words: &mut [Words],
) -> Threads {
    let mut released = Threads::default();
    for (warp, mut unseen) in waiting.warps() {
        let words = &mut words[warp * WARP..];
        while let Some(first) = lanes(unseen).next() {
            let members = words[first][0];
            let agree =
                words.iter().take(WARP).fold(0, |any, words| any | (words[0] ^ members)) == 0;
            let peers =
                if agree { unseen } else { select(unseen, |lane| words[lane][0] == members) };
            unseen &= !peers;
            if members & u64::from(live.0[warp] & !peers) == 0 {
                compute(collective, peers, words);
                released.0[warp] |= peers;
            }
        }
    }
    released
}

/// Completes the operation for a block whose threads have all come, if each names its whole warp.
pub fn complete_all(collective: Collective, live: &Threads, words: &mut [Words]) -> bool {
    let members = words.iter().fold(u64::MAX, |common, words| common & words[0]);
    let whole = members == u64::from(u32::MAX) && collective != Collective::ActiveMask;
    if whole {
        let warps = words.chunks_mut(WARP).zip(live.0).filter(|(_, peers)| *peers != 0);
        warps.for_each(|(words, peers)| compute(collective, peers, words));
    }
    whole
}

fn select(among: u32, holds: impl Fn(usize) -> bool) -> u32 {
    lanes(among).fold(0, |mask, lane| mask | (u32::from(holds(lane)) << lane))
}

fn compute(collective: Collective, peers: u32, words: &mut [Words]) {
    // What a lane that takes no part holds is undefined; here it is zero.
    let mut values = [0; WARP];
    for (value, words) in values.iter_mut().zip(&*words) {
        *value = words[1];
    }
    lanes(!peers).for_each(|lane| values[lane] = 0);
    let fold = |combine: fn(i64, i64) -> i64| {
        let operands = lanes(peers).map(|lane| values[lane].cast_signed());
        operands.reduce(combine).unwrap_or(0).cast_unsigned()
    };
    let equal_to = |value| select(peers, |lane| values[lane] == value);
    let for_all = match collective {
        Collective::Sync | Collective::ActiveMask => return,
        Collective::ShuffleUp => {
            return shuffle(peers, words, &values, |lane, by, _, bound| {
                lane.checked_sub(by).filter(|&from| from >= bound)
            });
        }
        Collective::ShuffleDown => {
            return shuffle(peers, words, &values, |lane, by, _, bound| up_to(lane + by, bound));
        }
        Collective::ShuffleButterfly => {
            return shuffle(peers, words, &values, |lane, by, _, bound| up_to(lane ^ by, bound));
        }
        Collective::ShuffleIndex => {
            return shuffle(peers, words, &values, |lane, index, segment, bound| {
                up_to((lane & segment) | (index & !segment), bound)
            });
        }
        Collective::Matrix(operation) => {
            let mut operands = [[0; 3]; WARP];
            lanes(peers).for_each(|lane| operands[lane].copy_from_slice(&words[lane][1..]));
            let results = super::matrix::compute(operation, &operands);
            return lanes(peers).for_each(|lane| words[lane][..2].copy_from_slice(&results[lane]));
        }
        Collective::MatchAny => {
            return lanes(peers).for_each(|lane| words[lane][0] = equal_to(values[lane]).into());
        }
        Collective::MatchAll if equal_to(fold(i64::min)) == peers => peers.into(),
        Collective::MatchAll => 0,
        Collective::Ballot => (peers & !equal_to(0)).into(),
        Collective::Sum => fold(i64::wrapping_add),
        Collective::Min => fold(i64::min),
        Collective::Max => fold(i64::max),
        Collective::And => fold(|a, b| a & b),
        Collective::Or => fold(|a, b| a | b),
        Collective::Xor => fold(|a, b| a ^ b),
    };
    lanes(peers).for_each(|lane| [words[lane][0], words[lane][1]] = [for_all, peers.into()]);
}

fn up_to(source: usize, bound: usize) -> Option<usize> {
    (source <= bound).then_some(source)
}

/// `source` gets a lane, its second operand, the bits that number its segment, and its bound.
fn shuffle(
    peers: u32,
    words: &mut [Words],
    values: &[u64; WARP],
    source: impl Fn(usize, usize, usize, usize) -> Option<usize>,
) {
    let take = |lane: usize, words: &mut Words, [by, clamps]: [u64; 2]| {
        let [operand, clamp, segment] = [by, clamps, clamps >> 8].map(|x| (x % 32) as usize);
        let source = source(lane, operand, segment, (lane & segment) | (clamp & !segment));
        [words[0], words[1]] = [values[source.unwrap_or(lane) % WARP], source.is_some().into()];
    };
    let operands = |words: &Words| [words[2], words[3]];
    // Mostly a whole warp has the same operands, and is not divided.
    let [by, _] = operands(&words[0]);
    let differences =
        |clamps| words.iter().take(WARP).fold(0, |any, it| any | (it[2] ^ by) | (it[3] ^ clamps));
    match words[0][3] {
        31 if peers == u32::MAX && differences(31) == 0 => {
            (0..WARP).zip(words).for_each(|(lane, words)| take(lane, words, [by, 31]));
        }
        _ => lanes(peers).for_each(|lane| {
            let own = operands(&words[lane]);
            take(lane, &mut words[lane], own);
        }),
    }
}
