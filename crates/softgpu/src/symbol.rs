//! Kernels' names as their authors wrote them.

/// The scopes and name at the start of a C++ symbol, which Numba's are too. Anything else stays as it is, and
/// so does a template's instance, whose arguments may be all that tells it from another.
pub fn plain_name(symbol: &str) -> String {
    let Some(mangled) = symbol.strip_prefix("_Z") else { return symbol.into() };
    let (mut rest, mut names) = (mangled.trim_start_matches(['N', 'L']), Vec::new());
    while let Some((digits, after)) =
        rest.find(|it: char| !it.is_ascii_digit()).map(|at| rest.split_at(at))
        && let Some((name, after)) = digits.parse().ok().and_then(|len| after.split_at_checked(len))
        && (names.is_empty() || mangled.starts_with('N'))
    {
        names.push(name);
        rest = after;
    }
    if names.is_empty() || rest.starts_with('I') { symbol.into() } else { names.join("::") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_lose_their_types() {
        for (symbol, name) in [
            ("_ZN8__main__3mixB3v31E5ArrayIxE", "__main__::mix"),
            ("_Z3add6float4", "add"),
            ("_Z5applyI3AddEvPf", "_Z5applyI3AddEvPf"),
            ("_Z99short", "_Z99short"),
            ("saxpy", "saxpy"),
        ] {
            assert_eq!(plain_name(symbol), name);
        }
    }
}
