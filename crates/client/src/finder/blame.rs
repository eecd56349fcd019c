//! Which frame of a stack is the user's own.

use gpupool_wire::observation::sites::Site;

/// How many of the libraries' functions a site keeps.
const MAX_THROUGH: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    pub module: String,
    pub function: String,
}

impl Frame {
    fn is_installed(&self) -> bool {
        ["/site-packages/", "/dist-packages/"].iter().any(|folder| self.file.contains(folder))
    }

    fn is_own(&self) -> bool {
        let is_standard = ["/lib/python3.", "/lib64/python3.", "<frozen "];
        // Libraries generate wrappers from text, which have no file.
        let is_generated = self.file.starts_with('<') && self.module != "__main__";
        !(self.is_installed()
            || is_standard.iter().any(|part| self.file.contains(part))
            || is_generated
            || self.package() == "gpupool")
    }

    /// Whether it is the script that pip wrote to start `program`, under the same prefix.
    fn launches(&self, program: &Self) -> bool {
        let Some((folder, name)) = self.file.rsplit_once('/') else { return false };
        let rest = folder.strip_suffix("/bin").and_then(|prefix| program.file.strip_prefix(prefix));
        !name.ends_with(".py") && rest.is_some_and(|rest| rest.starts_with("/lib"))
    }

    fn package(&self) -> &str {
        self.module.split('.').next().unwrap_or_default()
    }
}

/// The innermost frame outside all libraries. If the program is itself an installed package, the innermost in that.
pub fn site(innermost_first: &[Frame], call: &str) -> Option<Site> {
    let program = innermost_first.iter().rev().find(|frame| frame.is_installed());
    let is_own = |frame: &Frame| frame.is_own() && !program.is_some_and(|it| frame.launches(it));
    let own = innermost_first.iter().position(is_own).or_else(|| {
        let program = program?;
        innermost_first.iter().position(|frame| frame.package() == program.package())
    })?;
    let Frame { file, line, .. } = innermost_first[own].clone();
    let through = innermost_first[..own].iter().rev().take(MAX_THROUGH);
    let through = through.map(|frame| frame.function.clone()).collect();
    Some(Site { file, line, through, call: call.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blamed(stack: &[(&str, &str)]) -> Option<(u32, usize)> {
        let frames = stack.iter().zip(0..).map(|(&(file, module), line)| Frame {
            file: file.into(),
            module: module.into(),
            line,
            ..Frame::default()
        });
        site(&Vec::from_iter(frames), "cuCtxSynchronize")
            .map(|site| (site.line, site.through.len()))
    }

    const NUMBA: (&str, &str) =
        ("/v/lib/python3.12/site-packages/numba/cuda/api.py", "numba.cuda.api");
    const THREADING: (&str, &str) = ("/usr/lib/python3.12/threading.py", "threading");

    #[test]
    fn the_innermost_frame_outside_libraries_is_blamed() {
        let ours = ("/src/python/gpupool/grid.py", "gpupool.grid");
        let own = [("/home/gpupool/solver.py", "solver"), ("/home/gpupool/main.py", "__main__")];
        assert_eq!(
            blamed(&[NUMBA, ("<string>", "numba.cuda"), ours, own[0], own[1]]),
            Some((3, 3))
        );
        assert_eq!(blamed(&[("<stdin>", "__main__")]), Some((0, 0)));
        assert_eq!(blamed(&[NUMBA, ("/home/ada/bin/solve", "__main__")]), Some((1, 1)));
    }

    #[test]
    fn an_installed_program_is_blamed_in_its_own_package() {
        let solver = ("/v/lib/python3.12/site-packages/heat/solver.py", "heat.solver");
        let main = ("/v/lib/python3.12/site-packages/heat/cli.py", "heat.cli");
        assert_eq!(blamed(&[NUMBA, solver, main, ("/v/bin/heat", "__main__")]), Some((1, 1)));
        assert_eq!(blamed(&[THREADING]), None);
    }
}
