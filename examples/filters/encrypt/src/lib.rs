//! Keeps bodies encrypted in the broker, with XChaCha20-Poly1305.
//!
//! A stored body is a random nonce of 24 bytes, the ciphertext and the tag. The header `x-encrypted-v1` names its key.

use std::collections::BTreeMap;

use amqplug_sdk::{
    Change, Delivery, Message, MessageParts, MessageVerdict, Messages, Plugin, Subscriptions, Value, metrics, random,
};
use chacha20poly1305::aead::Aead;
use chacha20poly1305::{KeyInit, XChaCha20Poly1305, XNonce};

const HEADER: &str = "x-encrypted-v1";
const NONCE_LEN: usize = 24;

#[derive(serde::Deserialize)]
struct Settings {
    /// By name, each as 64 hexadecimal digits. An old key stays for as long as the broker has its messages.
    keys: BTreeMap<String, String>,
    /// The one for new messages, if there are several.
    current: Option<String>,
}

struct Encrypt {
    keys: BTreeMap<String, XChaCha20Poly1305>,
    current: String,
}

impl Plugin for Encrypt {
    type Settings = Settings;

    fn configure(Settings { keys, current }: Settings) -> Result<(Self, Subscriptions), String> {
        let current = current.or_else(|| keys.keys().next().filter(|_| keys.len() == 1).cloned());
        let current = current.filter(|name| keys.contains_key(name)).ok_or("`current` must name one of the `keys`")?;
        let cipher = |(name, digits): (String, String)| {
            let mut key = [0; 32];
            hex::decode_to_slice(digits.trim(), &mut key)
                .map_err(|_| format!("the key {name} is not 64 hexadecimal digits"))?;
            Ok((name, XChaCha20Poly1305::new(&key.into())))
        };
        let keys = keys.into_iter().map(cipher).collect::<Result<_, String>>()?;
        let whole = MessageParts { properties: true, body: true };
        Ok((Self { keys, current }, Subscriptions::new().publishes(whole).deliveries(whole)))
    }
}

impl Encrypt {
    fn open(&self, message: &Message) -> Option<Vec<u8>> {
        let Value::Text(name) = message.header(HEADER)? else { return None };
        let (nonce, sealed) = message.body.as_ref()?.split_at_checked(NONCE_LEN)?;
        self.keys.get(name)?.decrypt(XNonce::from_slice(nonce), sealed).ok()
    }
}

impl Messages for Encrypt {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        // A returned message that is published again. Sealed twice, it would be delivered as ciphertext that looks plain.
        if message.header(HEADER).is_some() {
            return match self.open(&message) {
                Some(_) => MessageVerdict::Forward,
                None => MessageVerdict::reject(406, "the message is encrypted already, and no key opens it"),
            };
        }
        let nonce = random::secure_bytes(NONCE_LEN as u32);
        let Ok(sealed) =
            self.keys[&self.current].encrypt(XNonce::from_slice(&nonce), &*message.body.unwrap_or_default())
        else {
            return MessageVerdict::reject(406, "the body cannot be encrypted");
        };
        Change { body: Some([nonce, sealed].concat()), ..Change::new() }
            .set_header(HEADER, self.current.as_str())
            .into()
    }

    fn on_delivery(&mut self, message: Message, _: Delivery) -> MessageVerdict {
        // What was stored before the plugin came, or has not passed it, is plain.
        if message.header(HEADER).is_none() {
            return MessageVerdict::Forward;
        }
        match self.open(&message) {
            Some(body) => Change { body: Some(body), ..Change::new() }.remove_header(HEADER).into(),
            // A rejection would destroy it or bring it straight back. The header tells the consumer that it is still sealed.
            None => {
                metrics::count("unreadable_total", &[], 1);
                MessageVerdict::Forward
            }
        }
    }
}

amqplug_sdk::export!(Encrypt: Messages);
