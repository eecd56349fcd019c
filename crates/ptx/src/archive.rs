//! Static libraries as inputs of a link.

use object::read::archive::ArchiveFile;

use crate::{ImageError, LinkError, LinkInput, Linkage, image, link, parse};

/// An `ar` archive of objects, fatbins, cubins or PTX.
pub struct Archive {
    name: String,
    bytes: Vec<u8>,
}

/// A member that has PTX for the device, and the names that it defines for others.
struct Member {
    name: String,
    text: String,
    exports: Vec<String>,
}

impl Archive {
    /// Checks the archive's own structure. Its members are opened only if a link needs a symbol.
    pub fn new(name: &str, bytes: &[u8]) -> Result<Self, ImageError> {
        contents(bytes)?;
        Ok(Self { name: name.to_owned(), bytes: bytes.to_vec() })
    }

    /// A member with no usable PTX, such as one of host code, defines nothing.
    fn members(&self, sm: u32) -> impl Iterator<Item = Member> {
        contents(&self.bytes).unwrap_or_default().into_iter().filter_map(move |(name, bytes)| {
            let text = image(bytes, sm).ok()?.into_owned();
            let module = parse(&text).ok()?;
            let functions = module.functions.into_iter().map(|it| (it.name, it.linkage));
            let variables = module.variables.into_iter().map(|it| (it.name, it.linkage));
            let exports = (functions.chain(variables))
                .filter(|(_, linkage)| !matches!(linkage, Linkage::Internal | Linkage::Extern));
            let name = format!("{}({})", self.name, String::from_utf8_lossy(name));
            Some(Member { name, text, exports: exports.map(|(name, _)| name).collect() })
        })
    }
}

/// A member's name and its bytes.
type Content<'a> = (&'a [u8], &'a [u8]);

fn contents(bytes: &[u8]) -> Result<Vec<Content<'_>>, ImageError> {
    let read = || -> object::Result<_> {
        let members = ArchiveFile::parse(bytes)?.members();
        members.map(|member| member.and_then(|it| Ok((it.name(), it.data(bytes)?)))).collect()
    };
    read().map_err(|error| ImageError::Malformed(format!("the archive cannot be read: {error}")))
}

/// As [`link`], with each member of the archives that is the first to define a missing symbol.
/// `sm` chooses among a member's PTX, as for [`image`].
pub fn link_with_archives(
    inputs: &[LinkInput],
    archives: &[Archive],
    sm: u32,
) -> Result<String, LinkError> {
    let mut unopened = archives.iter().flat_map(|archive| archive.members(sm));
    let (mut spare, mut taken) = (Vec::<Member>::new(), Vec::<Member>::new());
    loop {
        let members = taken.iter().map(|Member { name, text, .. }| LinkInput { name, text });
        let outcome = link(&inputs.iter().copied().chain(members).collect::<Vec<_>>());
        let Err(LinkError::Unresolved { symbol, .. }) = &outcome else { return outcome };
        let member = loop {
            match spare.iter().position(|member| member.exports.contains(symbol)) {
                Some(at) => break spare.remove(at),
                None => match unopened.next() {
                    Some(member) => spare.push(member),
                    None => return outcome,
                },
            }
        };
        taken.push(member);
    }
}
