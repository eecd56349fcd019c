//! How much device memory an image's variables take, known before a driver loads it.

use object::{Object, ObjectSection};

use super::fatbin::{self, EntryKind};
use super::{ELF_MAGIC, FATBIN_SECTIONS, image, open_elf};
use crate::{LazyModule, Linkage, Space, limits};

/// The bytes of the global and constant variables that a device of compute capability `sm` would
/// get from `bytes`. An image that cannot be read counts as 0, and is for the driver to judge.
pub fn variable_bytes(bytes: &[u8], sm: u32) -> u64 {
    in_machine_code(bytes, sm).or_else(|| in_ptx(bytes, sm)).unwrap_or(0)
}

fn in_ptx(bytes: &[u8], sm: u32) -> Option<u64> {
    let lazy = LazyModule::parse(&image(bytes, sm).ok()?).ok()?;
    let defined = lazy.module().variables.iter().filter(|variable| {
        matches!(variable.space, Space::Global | Space::Const)
            && variable.linkage != Linkage::Extern
    });
    Some(defined.map(|variable| variable.size).fold(0, u64::saturating_add))
}

fn in_machine_code(bytes: &[u8], sm: u32) -> Option<u64> {
    if !bytes.starts_with(ELF_MAGIC) {
        return in_fatbin(bytes, sm);
    }
    let file = open_elf(bytes).ok()?;
    match FATBIN_SECTIONS.iter().find_map(|name| file.section_by_name(name)) {
        Some(section) => in_fatbin(section.data().ok()?, sm),
        None => Some(in_cubin(&file)),
    }
}

/// The most of any cubin that the device could run.
fn in_fatbin(bytes: &[u8], sm: u32) -> Option<u64> {
    let mut budget = limits::TEXT_BYTES;
    let entries = fatbin::entries(bytes).ok()?;
    let runnable = entries
        .iter()
        .filter(|entry| entry.kind == EntryKind::Cubin && (sm / 10 * 10..=sm).contains(&entry.sm));
    runnable
        .filter_map(|entry| {
            budget = budget.checked_sub(entry.size())?;
            Some(in_cubin(&open_elf(&entry.contents().ok()?).ok()?))
        })
        .max()
}

fn in_cubin(file: &object::File) -> u64 {
    // Bank 0 is each kernel's parameters.
    let holds_variables = |name: &str| {
        name.starts_with(".nv.global")
            || (name.starts_with(".nv.constant") && !name.starts_with(".nv.constant0"))
    };
    file.sections()
        .filter(|section| section.name().is_ok_and(holds_variables))
        .map(|section| section.size())
        .fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_variables_in_device_memory_count() {
        let text = ".version 8.0\n.target sm_80\n.address_size 64\n\
                    .global .f32 table[1000];\n.const .b8 bytes[24];\n.shared .b8 tile[64];\n";
        assert_eq!(variable_bytes(text.as_bytes(), 80), 4024);
        // So large a module loads even with an invalid kernel.
        let large = format!("{text}{}.entry k() {{ nonsense; }}", " ".repeat(limits::EAGER_BYTES));
        assert_eq!(variable_bytes(large.as_bytes(), 80), 4024);
        assert_eq!(variable_bytes(b"not PTX", 80), 0);
    }
}
