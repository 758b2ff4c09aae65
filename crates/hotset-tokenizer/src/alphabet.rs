//! The two ways in which vocabularies spell bytes.

use hotset_format::TokenKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Alphabet {
    /// GPT-2's: a printable character for each byte.
    Bytes,
    /// SentencePiece's: the text itself, with `▁` for a space and `<0x0A>` for a lone byte.
    Pieces,
}

const fn spells_itself(byte: u8) -> bool {
    matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..)
}

/// The bytes that are spelled from U+0100 on.
const MOVED: [u8; 68] = {
    let (mut moved, mut count, mut byte) = ([0; 68], 0, 0);
    while count < moved.len() {
        if !spells_itself(byte) {
            moved[count] = byte;
            count += 1;
        }
        byte += 1;
    }
    moved
};

/// The byte that a token like `<0x0A>` stands for.
pub(crate) fn lone_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

impl Alphabet {
    pub fn space(self) -> char {
        match self {
            Self::Bytes => '\u{120}',
            Self::Pieces => '\u{2581}',
        }
    }

    /// `text` as the vocabulary would write it.
    pub fn spell(self, text: &str) -> String {
        let letter = |byte: u8| match MOVED.binary_search(&byte) {
            Ok(index) => char::from_u32(0x100 + index as u32).unwrap_or_default(),
            Err(_) => byte.into(),
        };
        match self {
            Self::Bytes => text.bytes().map(letter).collect(),
            Self::Pieces => text.replace(' ', "\u{2581}"),
        }
    }

    /// Appends the bytes that `token` stands for. Markers and padding stand for none.
    pub fn read(self, (token, kind): &(String, TokenKind), out: &mut Vec<u8>) {
        match (kind, self) {
            (TokenKind::Control | TokenKind::Unknown | TokenKind::Unused, _) => {}
            (TokenKind::UserDefined, Self::Bytes) => out.extend(token.bytes()),
            (TokenKind::Byte, Self::Pieces) => out.extend(lone_byte(token)),
            _ => token.chars().for_each(|letter| match (self, u32::from(letter)) {
                (Self::Bytes, byte @ 0..0x100) => out.push(byte as u8),
                (Self::Bytes, moved @ 0x100..0x144) => out.push(MOVED[moved as usize - 0x100]),
                (Self::Pieces, 0x2581) => out.push(b' '),
                _ => out.extend(letter.encode_utf8(&mut [0; 4]).bytes()),
            }),
        }
    }
}
