//! Parses the JSON that the proxy writes. Numbers stay text until a type asks for them.

use std::str::Chars;

const MAX_DEPTH: u32 = 64;

pub enum Json {
    Null,
    Bool(bool),
    Number(String),
    Text(String),
    List(Vec<Json>),
    Table(Vec<(String, Json)>),
}

pub fn parse(text: &str) -> Option<Json> {
    let mut parser = Parser(text.chars());
    let tree = parser.value(0)?;
    parser.peek().is_none().then_some(tree)
}

struct Parser<'a>(Chars<'a>);

impl Parser<'_> {
    /// The next character that is not white space.
    fn peek(&mut self) -> Option<u8> {
        self.0 = self.0.as_str().trim_ascii_start().chars();
        self.0.as_str().bytes().next()
    }

    fn eat(&mut self, wanted: u8) -> bool {
        self.peek() == Some(wanted) && self.0.next().is_some()
    }

    fn value(&mut self, depth: u32) -> Option<Json> {
        if depth > MAX_DEPTH {
            return None;
        }
        if self.eat(b'[') {
            let mut items = Vec::new();
            while !self.eat(b']') {
                (items.is_empty() || self.eat(b',')).then_some(())?;
                items.push(self.value(depth + 1)?);
            }
            return Some(Json::List(items));
        }
        if self.eat(b'{') {
            let mut entries = Vec::new();
            while !self.eat(b'}') {
                ((entries.is_empty() || self.eat(b',')) && self.eat(b'"')).then_some(())?;
                let key = self.text()?;
                self.eat(b':').then_some(())?;
                entries.push((key, self.value(depth + 1)?));
            }
            return Some(Json::Table(entries));
        }
        if self.eat(b'"') { self.text().map(Json::Text) } else { self.word() }
    }

    fn word(&mut self) -> Option<Json> {
        let rest = self.0.as_str();
        let length = rest.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte)).count();
        let (word, rest) = rest.split_at_checked(length)?;
        self.0 = rest.chars();
        match word.as_bytes() {
            b"null" => Some(Json::Null),
            b"true" => Some(Json::Bool(true)),
            b"false" => Some(Json::Bool(false)),
            [b'-' | b'0'..=b'9', ..] => Some(Json::Number(word.into())),
            _ => None,
        }
    }

    /// A string, after its opening quote.
    fn text(&mut self) -> Option<String> {
        let mut text = String::new();
        loop {
            text.push(match self.0.next()? {
                '"' => return Some(text),
                '\\' => self.escape()?,
                plain => plain,
            });
        }
    }

    fn escape(&mut self) -> Option<char> {
        Some(match self.0.next()? {
            'b' => '\u{8}',
            'f' => '\u{c}',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'u' => match self.code_unit()? {
                high @ 0xd800..0xdc00 => {
                    (self.0.next()? == '\\' && self.0.next()? == 'u').then_some(())?;
                    let low = self.code_unit()?.checked_sub(0xdc00).filter(|&low| low < 0x400)?;
                    char::from_u32(0x10000 + ((high - 0xd800) << 10) + low)?
                }
                unit => char::from_u32(unit)?,
            },
            literal @ ('"' | '\\' | '/') => literal,
            _ => return None,
        })
    }

    fn code_unit(&mut self) -> Option<u32> {
        (0..4).try_fold(0, |unit, _| Some(unit * 16 + self.0.next()?.to_digit(16)?))
    }
}
