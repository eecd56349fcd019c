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

fn select(among: u32, holds: impl Fn(usize) -> bool) -> u32 {
    lanes(among).fold(0, |mask, lane| mask | (u32::from(holds(lane)) << lane))
}

fn compute(collective: Collective, peers: u32, words: &mut [Words]) {
    // What a lane that takes no part holds is undefined; here it is zero.
    let mut values = [0; WARP];
    lanes(peers).for_each(|lane| values[lane] = words[lane][1]);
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
    for lane in lanes(peers) {
        let words = &mut words[lane];
        let [operand, clamp, segment] =
            [words[2], words[3], words[3] >> 8].map(|x| (x % 32) as usize);
        let source = source(lane, operand, segment, (lane & segment) | (clamp & !segment));
        [words[0], words[1]] = [values[source.unwrap_or(lane) % WARP], source.is_some().into()];
    }
}
