PRAGMA journal_mode = WAL;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE buckets (
        step, program, time, ready, running, seconds, handled, failed, handling_seconds,
        PRIMARY KEY (step, program, time)
    ) WITHOUT ROWID;
INSERT INTO "buckets" VALUES(10,'orders',1798376390,0,1,0.0,NULL,NULL,NULL);
INSERT INTO "buckets" VALUES(10,'orders',1798376400,0,1,1.73810351700012688525e+00,0,0,0.0);
INSERT INTO "buckets" VALUES(10,'orders',1798376410,0,1,9.98412832599979,0,0,0.0);
INSERT INTO "buckets" VALUES(10,'orders',1798376420,0,1,1.00234071189997848701e+01,1,1,0.00075);
INSERT INTO "buckets" VALUES(240,'orders',1798376160,0,1,0.0,NULL,NULL,NULL);
INSERT INTO "buckets" VALUES(240,'orders',1798376400,0,1,2.17456389619997025874e+01,1,1,0.00075);
CREATE TABLE marks (program, time, text, PRIMARY KEY (program, time, text))
        WITHOUT ROWID;
INSERT INTO "marks" VALUES('orders',1798376392.255,'0 -> 1: its queue does not exist, and a process may declare it');
COMMIT;
