//! The simplest loop nest that visits the elements of two arrays together. This is arithmetic alone.

use crate::layout::Layout;

/// One loop, with each side's stride in bytes.
#[derive(Clone, Copy)]
pub struct Loop {
    pub len: i64,
    pub target: i64,
    pub source: i64,
}

pub struct Walk {
    pub target: u64,
    pub source: u64,
    /// The bytes that are adjacent on both sides.
    pub run: i64,
    /// From the innermost. The target's strides are positive.
    pub loops: Vec<Loop>,
}

/// Rows at even distances, which one call of the driver can copy or fill.
#[derive(Clone, Copy)]
pub struct Rows {
    pub target: u64,
    pub source: u64,
    pub width: usize,
    pub count: usize,
    pub target_pitch: usize,
    pub source_pitch: usize,
}

/// `CU_DEVICE_ATTRIBUTE_MAX_PITCH`, which is the same on every device.
const MOST_PITCH: i64 = i32::MAX as i64;
/// Past this many calls, one kernel is cheaper.
const MOST_CALLS: i64 = 4;

impl Walk {
    /// The two have one shape, and some elements.
    pub fn new(target: &Layout, source: &Layout, itemsize: i64) -> Self {
        let mut walk = Self {
            target: target.address,
            source: source.address,
            run: itemsize,
            loops: Vec::new(),
        };
        let mut loops = Vec::new();
        for (to, from) in target.axes.iter().zip(&source.axes).filter(|(axis, _)| axis.len > 1) {
            let sign = if to.stride < 0 { -1 } else { 1 };
            if sign < 0 {
                walk.target = walk.target.wrapping_add_signed((to.len - 1) * to.stride);
                walk.source = walk.source.wrapping_add_signed((to.len - 1) * from.stride);
            }
            loops.push(Loop { len: to.len, target: sign * to.stride, source: sign * from.stride });
        }
        loops.sort_by_key(|each| each.target);
        for outer in loops {
            match walk.loops.last_mut() {
                None if (outer.target, outer.source) == (walk.run, walk.run) => {
                    walk.run *= outer.len
                }
                Some(inner)
                    if (outer.target, outer.source)
                        == (inner.len * inner.target, inner.len * inner.source) =>
                {
                    inner.len *= outer.len
                }
                _ => walk.loops.push(outer),
            }
        }
        walk
    }

    /// Whether a byte may be on both sides. For sides with the same strides, such as two columns, that is exact.
    pub fn may_overlap(&self) -> bool {
        let distance = self.source.wrapping_sub(self.target).cast_signed();
        if self.loops.iter().all(|each| each.target == each.source) && self.is_nested() {
            return spans(&self.loops, self.run, distance);
        }
        let reach = |side: fn(&Loop) -> i64| {
            self.loops.iter().map(|each| (each.len - 1) * side(each)).sum::<i64>()
        };
        let (below, above) = (reach(|each| each.source.min(0)), reach(|each| each.source.max(0)));
        distance + below < reach(|each| each.target) + self.run && distance + above + self.run > 0
    }

    /// Whether each of the target's loops steps over all that is inside it.
    fn is_nested(&self) -> bool {
        let extent = |inner: i64, each: &Loop| {
            (each.target >= inner).then(|| inner + (each.len - 1) * each.target)
        };
        self.loops.iter().try_fold(self.run, extent).is_some()
    }

    /// The walk as a few calls of the driver, if it can be.
    pub fn rows(&self) -> Option<Vec<Rows>> {
        let is_pitch = |stride| (self.run..=MOST_PITCH).contains(&stride);
        let pitched = self
            .loops
            .iter()
            .enumerate()
            .filter(|(_, each)| is_pitch(each.target) && is_pitch(each.source));
        let longest = pitched.max_by_key(|(_, each)| each.len).map(|(place, _)| place);
        let mut outer = self.loops.clone();
        let rows = longest.map_or(Loop { len: 1, target: self.run, source: self.run }, |place| {
            outer.remove(place)
        });
        if outer.iter().map(|each| each.len).product::<i64>() > MOST_CALLS {
            return None;
        }
        let size = |number: i64| usize::try_from(number).ok();
        let first = Rows {
            target: self.target,
            source: self.source,
            width: size(self.run)?,
            count: size(rows.len)?,
            target_pitch: size(rows.target)?,
            source_pitch: size(rows.source)?,
        };
        Some(outer.iter().fold(vec![first], |calls, each| {
            let shift = |rows: Rows, place: i64| Rows {
                target: rows.target.wrapping_add_signed(place * each.target),
                source: rows.source.wrapping_add_signed(place * each.source),
                ..rows
            };
            (0..each.len)
                .flat_map(|place| calls.iter().map(move |&rows| shift(rows, place)))
                .collect()
        }))
    }
}

/// Whether two bytes of a nested walk's target are `distance` apart.
fn spans(loops: &[Loop], run: i64, distance: i64) -> bool {
    let Some((outer, inner)) = loops.split_last() else { return distance.abs() < run };
    // What is inside is no longer than one step, so only the two nearest counts of steps can do.
    let steps = distance.div_euclid(outer.target);
    [steps, steps + 1]
        .iter()
        .any(|steps| steps.abs() < outer.len && spans(inner, run, distance - steps * outer.target))
}
