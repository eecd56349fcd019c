//! The bytes that one piece of work touched, and how.

use std::ops::Range;

/// A set of addresses.
#[derive(Default)]
pub struct Ranges {
    list: Vec<Range<u64>>,
    /// So many at the start are in order, and apart.
    settled: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Read,
    Write,
    /// An atomic update by a kernel that never looks at the result of one.
    Reduce,
    /// A read that may be waiting for another stream.
    Poll,
    /// A write that another stream may be waiting for.
    Signal,
}

#[derive(Default)]
pub struct Footprint([Ranges; 5]);

impl Ranges {
    pub fn len(&self) -> usize {
        self.list.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Range<u64>> {
        self.list.iter()
    }

    pub fn add(&mut self, range: Range<u64>) {
        match self.list.last_mut() {
            Some(last) if (last.start..=last.end).contains(&range.start) => {
                last.end = last.end.max(range.end);
            }
            _ => self.list.push(range),
        }
        if self.list.len() > 2 * self.settled + 1024 {
            self.settle();
        }
    }

    pub fn settle(&mut self) {
        self.list.sort_by_key(|range| range.start);
        self.list.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        self.settled = self.list.len();
    }

    pub fn contains(&self, address: u64) -> bool {
        let (settled, rest) = self.list.split_at(self.settled);
        let near = settled.get(settled.partition_point(|range| range.end <= address));
        near.into_iter().chain(rest).any(|range| range.contains(&address))
    }

    /// The least address that is in both sets, which are settled.
    pub fn meet(&self, other: &Self) -> Option<u64> {
        let (mut these, mut those) = (&self.list[..], &other.list[..]);
        loop {
            let start = those.first()?.start;
            these = &these[these.partition_point(|range| range.end <= start)..];
            if these.first()?.start < those[0].end {
                return Some(start.max(these[0].start));
            }
            (these, those) = (those, these);
        }
    }
}

impl Footprint {
    pub fn add(&mut self, how: Use, range: Range<u64>) {
        self.0[how as usize].add(range);
    }

    pub fn of(&self, how: Use) -> &Ranges {
        &self.0[how as usize]
    }

    pub fn changed(&self) -> impl Iterator<Item = &Range<u64>> {
        [Use::Write, Use::Reduce, Use::Signal].into_iter().flat_map(|how| self.of(how).iter())
    }

    /// How many separate ranges it holds.
    pub fn len(&self) -> usize {
        self.0.iter().map(Ranges::len).sum()
    }

    pub fn settle(&mut self) {
        for ranges in &mut self.0 {
            ranges.settle();
            ranges.list.shrink_to_fit();
        }
    }
}
