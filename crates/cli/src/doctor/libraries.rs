//! Says which math libraries nodes have. One that is missing fails no check, since many programs need none.

use std::collections::BTreeMap;

use gpupool_placement::Versions;

use super::print;

const MOST_NAMED: usize = 4;

/// One line for each set of versions, and a remedy for each library that it lacks.
pub fn report(nodes: &[(&str, Versions)]) {
    let mut groups = BTreeMap::new();
    for &(name, versions) in nodes {
        groups.entry(versions.to_string()).or_insert((versions, Vec::new())).1.push(name);
    }
    for (versions, names) in groups.into_values() {
        let mut who = names[..names.len().min(MOST_NAMED)].join(", ");
        if names.len() > MOST_NAMED {
            who += &format!(" and {} more", names.len() - MOST_NAMED);
        }
        print("ok", "versions", format_args!("{versions} on {who}"));
        for title in versions.lacks(Versions { cuda: 0, cublas: 1, cudnn: 1 }) {
            print("none", title, format_args!("not on {who}, and PyTorch needs it"));
            print("", "remedy", versions.remedy(title));
        }
    }
}
