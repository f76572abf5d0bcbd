BEGIN TRANSACTION;
CREATE TABLE idempotency_receipts (
	operation VARCHAR(32) NOT NULL,
	step VARCHAR(36) NOT NULL,
	caller VARCHAR(64),
	fingerprint VARCHAR(64) NOT NULL,
	meaning VARCHAR(64) NOT NULL,
	credentials VARCHAR(64) NOT NULL,
	identity VARCHAR(64),
	expires BIGINT NOT NULL,
	result TEXT,
	PRIMARY KEY (operation, step)
);
INSERT INTO "idempotency_receipts" VALUES('35283acc18dd3574eaf3dfcecee30c3b','4d6e399c-a4cc-495c-b118-1797b4846094',NULL,'42b10beb404c374e53a0f0e41bd8e757','','966c4f3545f75d00af894d4519f173f7','',4951889690545,'AVsxLCJmb3IgWm/DqyJd');
INSERT INTO "idempotency_receipts" VALUES('d9dd3f391150395dc936c69a3f335d7b','09d99f79-4cd1-4400-8d75-983e6bacc9e2','49915e0d7d4b402e3017d010bc1c0e83cac6c797d6c16e66340fe3268693a6a1','42b10beb404c374e53a0f0e41bd8e757','','',NULL,4951889690691,'Aq/+iKTDpgkq0n0Uuf2Wfjp1OA70ltjSEHMKwzKR/Uc6dV/TcRfnUKCnqYT5/90=');
CREATE INDEX idempotency_receipts_expires ON idempotency_receipts (expires);
COMMIT;
