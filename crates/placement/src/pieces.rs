//! A fixed cut of a device, for a scheduler that can only choose among devices that do not overlap.

use crate::room::{Room, Want};
use crate::{Demand, Device, Hold, Portion};

/// Holds that can all be had at once: the slices that exist, and as many more of the profile `slice` as fit. With
/// neither, it is the whole device, if that can be leased.
pub fn pieces(device: &Device, slice: Option<&str>) -> Vec<Hold> {
    let (mut room, mut pieces) = (Room::of(device), Vec::new());
    for hold in (0..device.instances.len()).map(|index| Hold::Instance { index }) {
        if let Some(after) = room.after(device, hold) {
            room = after;
            pieces.push(hold);
        }
    }
    let want = slice.and_then(|it| Want::of(&Demand::new(1, Portion::Slice(it.into())), device));
    while let Some((hold, after)) = want.and_then(|want| room.give(device, want)) {
        room = after;
        pieces.push(hold);
    }
    pieces.extend(room.after(device, Hold::Whole).map(|_| Hold::Whole));
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Instance, Profile};

    #[test]
    fn new_slices_fill_the_room_around_those_that_exist() {
        let name = String::from("2g.20gb");
        let profile =
            Profile { id: 14, name, memory: 20, size: 2, starts: vec![0, 2, 4], limit: 3 };
        let mut device = Device { profiles: vec![profile], ..Device::plain("H100", 80) };
        assert_eq!(pieces(&device, None), [Hold::Whole]);
        assert_eq!(pieces(&device, Some("3g")), [Hold::Whole]);
        assert_eq!(pieces(&device, Some("2g")).len(), 3);

        device.instances.push(Instance {
            profile: "4g.40gb".into(),
            memory: 40,
            start: 0,
            size: 4,
        });
        let existing = Hold::Instance { index: 0 };
        assert_eq!(pieces(&device, None), [existing]);
        assert_eq!(pieces(&device, Some("2g")), [existing, Hold::Slice { profile: 14, start: 4 }]);
        assert_eq!(pieces(&Device { whole: false, ..Device::plain("H100", 80) }, None), []);
    }
}
