//! Protobuf fields, read and written in place. The generated types would allocate for each.

use prost::encoding::{
    DecodeContext, WireType, decode_key, decode_varint, encode_varint, skip_field,
};

pub(super) struct Unreadable;

/// Calls `each` with the number and the bytes of every string, bytes and message field.
pub(super) fn read<'a>(
    mut message: &'a [u8],
    mut each: impl FnMut(u32, &'a [u8]) -> Result<(), Unreadable>,
) -> Result<(), Unreadable> {
    while !message.is_empty() {
        match decode_key(&mut message).map_err(|_| Unreadable)? {
            (number, WireType::LengthDelimited) => {
                let length = decode_varint(&mut message).ok().and_then(|n| n.try_into().ok());
                each(
                    number,
                    length.and_then(|n: usize| message.split_off(..n)).ok_or(Unreadable)?,
                )?;
            }
            (number, other) => skip_field(other, number, &mut message, DecodeContext::default())
                .map_err(|_| Unreadable)?,
        }
    }
    Ok(())
}

/// Calls `each` with every field at the end of a path of field numbers.
pub(super) fn read_at<'a>(
    message: &'a [u8],
    path: &[u32],
    each: &mut impl FnMut(&'a [u8]) -> Result<(), Unreadable>,
) -> Result<(), Unreadable> {
    let Some((&first, rest)) = path.split_first() else { return each(message) };
    read(message, |number, field| if number == first { read_at(field, rest, each) } else { Ok(()) })
}

pub(super) fn text(field: &[u8]) -> Result<&str, Unreadable> {
    str::from_utf8(field).map_err(|_| Unreadable)
}

/// A message being written. Field numbers are below 16, so that each key is one byte.
pub(super) struct Writer(pub Vec<u8>);

impl Writer {
    pub fn number(&mut self, field: u8, value: u64) {
        self.0.push(field << 3 | WireType::Varint as u8);
        encode_varint(value, &mut self.0);
    }

    pub fn text(&mut self, field: u8, value: &str) {
        self.0.push(field << 3 | WireType::LengthDelimited as u8);
        encode_varint(value.len() as u64, &mut self.0);
        self.0.extend_from_slice(value.as_bytes());
    }

    pub fn message(&mut self, field: u8, fill: impl FnOnce(&mut Self)) {
        self.0.extend([field << 3 | WireType::LengthDelimited as u8, 0]);
        let start = self.0.len();
        fill(self);
        let length = self.0.len() - start;
        match (u8::try_from(length), self.0.get_mut(start - 1)) {
            (Ok(short @ ..128), Some(place)) => *place = short,
            _ => {
                let mut long = Vec::new();
                encode_varint(length as u64, &mut long);
                self.0.splice(start - 1..start, long);
            }
        }
    }
}
